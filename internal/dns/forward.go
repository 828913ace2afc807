package dns

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"k8s.io/utils/lru"
)

const (
	// maxForwarded bounds the queries that wait for upstream.
	maxForwarded = 512
	// forwardGrace lets a client's queries be answered before its next ones
	// push them out, and so bounds the rate at which it can flood upstream.
	forwardGrace = 250 * time.Millisecond
	// A stub resolver gives up after 5 s, and should hear from us before that.
	forwardTimeout = 3 * time.Second
	// patience is how long a server has the query to itself.
	patience = time.Second
)

// forwarder asks upstream servers.
type forwarder struct {
	upstreamList
	timeout, patience time.Duration
	waiting           limiter
	cache             answerCache
	needed            atomic.Bool // a client has asked for a name outside the cluster

	// The server's.
	ctx     context.Context
	working *sync.WaitGroup
	zone    *atomic.Pointer[zone]

	flightsMu sync.Mutex
	flights   map[request]*flight
}

// request is all of a client's query that goes upstream.
type request struct {
	question                     dns.Question
	recurse, dnssec, noCheck, ad bool
}

// flight is a request under way. Those who want the same wait for it, which
// also keeps a query that loops through another resolver from multiplying.
// Unlike a singleflight call, it ends when nobody waits any more, so that
// maxForwarded bounds the sockets too.
type flight struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{}
	reply   *dns.Msg
}

// turn is a request to one server.
type turn struct {
	server netip.AddrPort
	request
}

func newForwarder(s *Server, resolvConf string) *forwarder {
	return &forwarder{
		upstreamList: upstreamList{resolvConf: resolvConf, ownPort: s.Port(), records: map[netip.AddrPort]*track{}},
		timeout:      forwardTimeout,
		patience:     patience,
		waiting:      limiter{size: maxForwarded, grace: forwardGrace, dropped: shed.WithLabelValues("waiting_query")},
		cache:        answerCache{lru.New(maxCached)},
		ctx:          s.ctx,
		working:      &s.working,
		zone:         &s.zone,
		flights:      map[request]*flight{},
	}
}

func requestFor(query *dns.Msg, question dns.Question) request {
	opt := query.IsEdns0()
	question.Name = strings.ToLower(question.Name)
	return request{question, query.RecursionDesired, opt != nil && opt.Do(), query.CheckingDisabled, query.AuthenticatedData}
}

// ask returns upstream's reply, for the caller to keep; nil if there is none
// by the time that ctx ends.
func (f *forwarder) ask(ctx context.Context, z *zone, r request) *dns.Msg {
	f.flightsMu.Lock()
	current := f.flights[r]
	if current == nil {
		current = f.launch(z, r)
		f.flights[r] = current
	}
	current.waiters++
	f.flightsMu.Unlock()

	var reply *dns.Msg
	select {
	case <-current.done:
		reply = current.reply
	case <-ctx.Done():
	}

	f.flightsMu.Lock()
	// Nobody may join a flight that has ended, or that is about to be cancelled.
	current.waiters--
	if f.flights[r] == current && (current.waiters == 0 || ctx.Err() == nil) {
		delete(f.flights, r)
		current.cancel()
	}
	f.flightsMu.Unlock()
	if reply == nil {
		return nil
	}
	return reply.Copy()
}

func (f *forwarder) launch(z *zone, r request) *flight {
	ctx, cancel := context.WithCancel(f.ctx)
	current := &flight{cancel: cancel, done: make(chan struct{})}
	f.working.Go(func() {
		defer close(current.done)
		servers := f.servers(z)
		var turns []turn
		for _, server := range f.choose(z) {
			turns = append(turns, turn{server, r})
		}
		current.reply = f.askInTurn(ctx, turns)
		f.cache.put(r, servers, current.reply)
	})
	return current
}

// askInTurn moves on to the next turn when one fails or is slow, and takes
// the first final answer from any of them.
func (f *forwarder) askInTurn(ctx context.Context, turns []turn) (best *dns.Msg) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	replies := make(chan *dns.Msg, len(turns))
	for pending := 0; pending > 0 || len(turns) > 0 && ctx.Err() == nil; {
		if len(turns) > 0 && ctx.Err() == nil {
			next := turns[0]
			turns = turns[1:]
			pending++
			// Read here, ahead of the wait below, since the goroutine may start late.
			start := time.Now()
			attempts.Go(func() { replies <- f.attempt(ctx, next.server, next.request, start) })
		}
		select {
		case reply := <-replies:
			pending--
			if isFinal(reply) {
				return reply
			}
			if reply != nil {
				best = reply
			}
		case <-time.After(f.patience):
		}
	}
	return best
}

// attempt asks one server, whose turn began at start, and notes how it did.
func (f *forwarder) attempt(ctx context.Context, server netip.AddrPort, r request, start time.Time) *dns.Msg {
	reply, err := f.exchange(ctx, server, r)
	late := err != nil && (ctx.Err() == nil || time.Since(start) >= f.patience)
	f.note(server, r, reply, late)
	upstreamQueries.WithLabelValues(server.String()).Inc()
	if err == nil {
		upstreamDuration.Observe(time.Since(start).Seconds())
	}
	if late || err == nil && !isFinal(reply) {
		upstreamFailures.WithLabelValues(server.String()).Inc()
	}
	return reply
}

// isFinal is false where another server might know better.
func isFinal(reply *dns.Msg) bool {
	return reply != nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError)
}

func (f *forwarder) exchange(ctx context.Context, server netip.AddrPort, r request) (*dns.Msg, error) {
	query := &dns.Msg{
		MsgHdr:   dns.MsgHdr{Id: dns.Id(), RecursionDesired: r.recurse, CheckingDisabled: r.noCheck, AuthenticatedData: r.ad},
		Question: []dns.Question{r.question},
	}
	reply, err := f.exchangeOver(ctx, "udp", server, query.SetEdns0(safeSize, r.dnssec))
	if err == nil && reply.Rcode == dns.RcodeFormatError {
		query.Extra = nil // a server from before EDNS
		reply, err = f.exchangeOver(ctx, "udp", server, query)
	}
	// A server may cut a reply in mid-record, which is an error to the parser.
	if reply != nil && reply.Truncated {
		reply, err = f.exchangeOver(ctx, "tcp", server, query)
	}
	if err != nil {
		return nil, err
	}
	if reply.Rcode > 0xf || !reply.Response || !sameQuestion(reply, r.question) {
		return nil, errors.New("the reply does not fit the query")
	}
	// EDNS is between neighbours: each client gets its own.
	reply.Extra = slices.DeleteFunc(reply.Extra, func(r dns.RR) bool { return r.Header().Rrtype == dns.TypeOPT })
	return reply, nil
}

// sameQuestion lets a refusal pass without its question, as some servers send it.
func sameQuestion(reply *dns.Msg, asked dns.Question) bool {
	if len(reply.Question) != 1 {
		return !isFinal(reply)
	}
	q := reply.Question[0]
	return q.Qtype == asked.Qtype && q.Qclass == asked.Qclass && strings.EqualFold(q.Name, asked.Name)
}

// exchangeOver uses a new socket each time: its random port guards against forged replies.
func (f *forwarder) exchangeOver(ctx context.Context, network string, server netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	client := dns.Client{Net: network, Timeout: f.timeout}
	conn, err := client.DialContext(ctx, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	reply, _, err := client.ExchangeWithConn(query, conn)
	return reply, err
}
