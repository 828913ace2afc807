package trace

import (
	"math"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// stage is a part of the kernel that can drop a packet: an iptables table, by its name, or one of these.
type stage string

const (
	stageConntrack stage = "conntrack"
	stageRouting   stage = "routing"
	stageOther     stage = "other"    // whatever else has a hook, such as IPVS or SELinux
	stageSent      stage = "sent"     // all that follows the last hook
	stageReceived  stage = "received" // the socket
)

// checkpoint is a base chain of ours. The kernel reports its policy for each traced packet.
type checkpoint struct {
	hook     nftables.ChainHook
	priority nftables.ChainPriority
	next     stage // what the packet meets after it
}

// first comes after the hook by which bridge netfilter keeps a packet from passing PREROUTING twice.
const first, last = math.MinInt32 + 1, math.MaxInt32 - 1

var hookNames = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// checkpoints has them by the name of their chain.
var checkpoints = func() map[string]checkpoint {
	// Each priority is one more than that of the stage before.
	beforeRouting := []checkpoint{{0, first, "raw"}, {0, -299, stageConntrack}, {0, -199, "mangle"}, {0, -149, "nat"}}
	all := map[string]checkpoint{}
	for hook, list := range [...][]checkpoint{
		unix.NF_INET_PRE_ROUTING:  append(beforeRouting, []checkpoint{{0, -99, stageOther}, {0, last, stageRouting}}...),
		unix.NF_INET_LOCAL_IN:     {{0, first, "mangle"}, {0, -149, "filter"}, {0, 1, "security"}, {0, 51, stageOther}, {0, last, stageReceived}},
		unix.NF_INET_FORWARD:      {{0, first, "mangle"}, {0, -149, "filter"}, {0, 1, "security"}, {0, 51, stageOther}},
		unix.NF_INET_LOCAL_OUT:    append(beforeRouting, []checkpoint{{0, -99, "filter"}, {0, 1, "security"}, {0, 51, stageOther}}...),
		unix.NF_INET_POST_ROUTING: {{0, first, "mangle"}, {0, -149, "nat"}, {0, 101, stageOther}, {0, last, stageSent}},
	} {
		for _, c := range list {
			c.hook = nftables.ChainHook(hook)
			all[hookNames[hook]+"-"+string(c.next)] = c
		}
	}
	return all
}()

// isEntry reports whether packets begin their way through the host here.
func (c checkpoint) isEntry() bool { return c.next == "raw" }

func (c checkpoint) isExit() bool { return c.next == stageSent || c.next == stageReceived }
