package nftables

import (
	"stillproxy/internal/dataplane/nlattr"
	"stillproxy/internal/plan"
)

// Refused implements backend.Reporter.
func (b *Backend) Refused(p *plan.Plan) (uint64, error) {
	return nlattr.Refused(p.Family, TableName, chainRefuse)
}
