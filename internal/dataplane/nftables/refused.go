package nftables

import (
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
)

// Refused implements backend.Reporter.
func (b *Backend) Refused(p *plan.Plan) (uint64, error) {
	return netfilter.Refused(p.Family, TableName, chainRefuse)
}
