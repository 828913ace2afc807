package route

import "stillproxy/internal/netfilter"

// DeleteFlows goes when the syncer calls netfilter's.
var DeleteFlows = netfilter.DeleteFlows

func (o Overlap) String() string { return o.Condition().Message }
