package announce

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/nudge"

	"github.com/hashicorp/memberlist"
)

const (
	// exchangePeriod is how often a node rejoins each peer, which swaps their claims.
	exchangePeriod = time.Second
	// claimLife ends a claim that is not repeated, should memberlist see no failure.
	claimLife = 4 * exchangePeriod
	// restartWait is how long peers wait for a daemon that stopped cleanly.
	restartWait = 10 * time.Second
)

// membership says which group to be in. The zero value is none.
type membership struct {
	self    netip.Addr
	others  []netip.Addr
	port    uint16
	keyFile string
}

// group keeps the claims of the peers that live. Its methods never wait for the network.
type group struct {
	changed     func()
	reconfigure nudge.Chan

	mu      sync.Mutex
	wanted  membership
	session *session
	own     claim
	heard   map[netip.Addr]heardClaim
	errors  map[netip.Addr]error // of the last exchange with each peer
	err     error                // of the key file or the port
}

type heardClaim struct {
	*claim
	at, until time.Time
}

// session is one run of memberlist. Other settings or keys get a new one.
type session struct {
	*group
	membership
	keys   [][]byte
	list   *memberlist.Memberlist
	nudges []nudge.Chan
	ctx    context.Context
	cancel context.CancelFunc
}

func (g *group) configure(m membership) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !reflect.DeepEqual(m, g.wanted) {
		g.wanted = m
		g.reconfigure.Send()
	}
}

// run follows the settings and the key file until ctx ends.
func (g *group) run(ctx context.Context) {
	var (
		s    *session
		keys [][]byte // the last good ones
	)
	defer func() { s.close() }()
	for {
		g.mu.Lock()
		wanted := g.wanted
		g.mu.Unlock()
		var (
			err   error
			again <-chan time.Time
		)
		if len(wanted.others) > 0 {
			var read [][]byte
			read, err = readKeys(wanted.keyFile)
			if err == nil {
				keys = read
			}
			again = time.After(exchangePeriod)
		}
		if s != nil && (!reflect.DeepEqual(s.membership, wanted) || !reflect.DeepEqual(s.keys, keys)) {
			s.close()
			s = nil
		}
		if s == nil && len(wanted.others) > 0 && keys != nil {
			var failed error
			s, failed = g.open(ctx, wanted, keys)
			if failed != nil {
				err = fmt.Errorf("cannot listen for peers: %w; "+
					"free the port, or set another under [announce] on every node", failed)
			}
		}
		g.mu.Lock()
		g.session, g.err = s, err
		if s == nil {
			clear(g.errors)
		}
		g.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-g.reconfigure:
		case <-again:
		}
	}
}

func (g *group) open(ctx context.Context, m membership, keys [][]byte) (_ *session, err error) {
	s := &session{group: g, membership: m, keys: keys}
	c := memberlist.DefaultLANConfig()
	// memberlist reads a node's record without its lock when the name is the bare address.
	c.Name, c.BindAddr, c.BindPort = netip.AddrPortFrom(m.self, m.port).String(), m.self.String(), int(m.port)
	c.Delegate, c.Events, c.LogOutput = s, s, io.Discard
	// A peer is dead after one missed probe and 0.8 s of silence. That can be
	// this short because its addresses are taken only if ARP is silent too.
	c.ProbeInterval, c.ProbeTimeout, c.GossipInterval = 200*time.Millisecond, 100*time.Millisecond, 100*time.Millisecond
	c.SuspicionMult, c.SuspicionMaxTimeoutMult, c.AwarenessMaxMultiplier = 4, 1, 1
	c.TCPTimeout, c.PushPullInterval, c.DeadNodeReclaimTime = exchangePeriod, 0, time.Nanosecond
	if c.Keyring, err = memberlist.NewKeyring(keys, keys[0]); err != nil {
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancel(ctx)
	if s.list, err = memberlist.Create(c); err != nil {
		s.cancel()
		return nil, err
	}
	for _, peer := range m.others {
		changed := nudge.New()
		s.nudges = append(s.nudges, changed)
		go func() {
			for s.ctx.Err() == nil {
				again := time.After(exchangePeriod)
				s.exchange(peer)
				select {
				case <-again:
				case <-changed:
				case <-s.ctx.Done():
				}
			}
		}()
	}
	return s, nil
}

func (s *session) close() {
	if s != nil {
		s.cancel()
		_ = s.list.Shutdown() // It returns no error.
	}
}

func (s *session) exchange(peer netip.Addr) {
	_, err := s.list.Join([]string{netip.AddrPortFrom(peer, s.port).String()})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.errors[peer] = err
	// A host whose daemon restarts refuses the connection. A silent one is gone.
	if h, ok := s.heard[peer]; ok && h.Pause > 0 && mentions(err, "dial tcp") && !mentions(err, "refused") {
		delete(s.heard, peer)
		s.changed()
	}
}

// mentions looks at an error's text, as memberlist wraps none.
func mentions(err error, text string) bool { return err != nil && strings.Contains(err.Error(), text) }

// setClaim makes c this node's claim, and sends it if it is new.
func (g *group) setClaim(c claim) {
	g.mu.Lock()
	defer g.mu.Unlock()
	c.Run, c.Serial = g.own.Run, g.own.Serial
	if reflect.DeepEqual(c, g.own) {
		return
	}
	c.Serial++
	g.own = c
	if g.session != nil {
		for _, changed := range g.session.nudges {
			changed.Send()
		}
	}
}

// flush waits until the running peers have this node's claim, or cannot be reached.
func (g *group) flush() {
	var exchanges sync.WaitGroup
	g.mu.Lock()
	for peer, h := range g.heard {
		if s := g.session; s != nil && h.Pause == 0 {
			exchanges.Go(func() { s.exchange(peer) })
		}
	}
	g.mu.Unlock()
	exchanges.Wait()
}

// claims returns those of the peers, each Pause being what is left of it.
func (g *group) claims(now time.Time) []*claim {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.heard, func(_ netip.Addr, h heardClaim) bool { return !now.Before(h.until) })
	var claims []*claim
	for _, h := range g.heard {
		c := *h.claim
		if c.Pause > 0 {
			c.Pause = h.until.Sub(now)
		}
		claims = append(claims, &c)
	}
	return claims
}

// failures returns why each peer cannot be reached, and what is wrong on this side.
func (g *group) failures() (map[netip.Addr]error, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.errors), g.err
}

// hear takes a claim from its node, or else at second hand.
func (g *group) hear(c *claim, direct bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	old, known := g.heard[c.Node]
	if !c.Node.IsValid() || c.Node == g.wanted.self || known && (!direct || c.Run == old.Run && c.Serial < old.Serial) {
		return
	}
	life, now := claimLife, time.Now()
	if c.Pause > 0 {
		life = min(c.Pause, restartWait)
	}
	g.heard[c.Node] = heardClaim{c, now, now.Add(life)}
	if !known || c.Run != old.Run || c.Serial != old.Serial {
		g.changed()
	}
}

// LocalState gives this node's claim, then those of stopped daemons, which cannot tell a newcomer themselves.
func (s *session) LocalState(bool) []byte {
	paused := slices.DeleteFunc(s.claims(time.Now()), func(c *claim) bool { return c.Pause == 0 })
	s.mu.Lock()
	own := s.own
	s.mu.Unlock()
	data, _ := json.Marshal(append([]*claim{&own}, paused...)) // These types always encode.
	return data
}

func (s *session) MergeRemoteState(data []byte, _ bool) {
	var claims []claim
	if json.Unmarshal(data, &claims) == nil {
		for i := range claims {
			s.hear(&claims[i], i == 0)
		}
	}
}

func (s *session) NotifyLeave(node *memberlist.Node) {
	name, _ := netip.ParseAddrPort(node.Name)
	peer := name.Addr()
	s.mu.Lock()
	defer s.mu.Unlock()
	// The news may be older than a claim that has just come.
	if h, ok := s.heard[peer]; ok && h.Pause == 0 && s.ctx.Err() == nil {
		h.until = h.at.Add(exchangePeriod)
		s.heard[peer] = h
		s.changed()
	}
}

func (*session) NotifyJoin(*memberlist.Node)     {}
func (*session) NotifyUpdate(*memberlist.Node)   {}
func (*session) NodeMeta(int) []byte             { return nil }
func (*session) NotifyMsg([]byte)                {}
func (*session) GetBroadcasts(int, int) [][]byte { return nil }
