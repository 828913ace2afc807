package dns

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	// maxForwarded bounds the queries that wait for upstream. More fail at once.
	maxForwarded = 512
	// A stub resolver gives up after 5 s, and should hear from us before that.
	forwardTimeout = 3 * time.Second
	// patience is how long a server has the query to itself.
	patience = time.Second
)

// forwarder asks upstream servers.
type forwarder struct {
	*upstreamList
	places            chan struct{}
	timeout, patience time.Duration

	mu      sync.Mutex
	flights map[request]*flight
}

// request is all of a client's query that goes upstream.
type request struct {
	question                     dns.Question
	recurse, dnssec, noCheck, ad bool
}

// flight is a request under way. Those who want the same wait for it, which
// also keeps a query that loops through another resolver from multiplying.
type flight struct {
	done  chan struct{}
	reply *dns.Msg
}

func newForwarder(resolvConf string, ownPort uint16) *forwarder {
	return &forwarder{
		upstreamList: newUpstreamList(resolvConf, ownPort),
		places:       make(chan struct{}, maxForwarded),
		timeout:      forwardTimeout,
		patience:     patience,
		flights:      map[request]*flight{},
	}
}

func requestFor(query *dns.Msg, question dns.Question) request {
	opt := query.IsEdns0()
	question.Name = strings.ToLower(question.Name)
	return request{question, query.RecursionDesired, opt != nil && opt.Do(), query.CheckingDisabled, query.AuthenticatedData}
}

// admit takes a place among the waiting queries, which release gives back.
func (f *forwarder) admit() bool {
	select {
	case f.places <- struct{}{}:
		return true
	default:
		return false
	}
}

func (f *forwarder) release() { <-f.places }

// ask returns upstream's reply, for the caller to keep; nil if there is none.
func (f *forwarder) ask(ctx context.Context, z *zone, r request) *dns.Msg {
	f.mu.Lock()
	current, joined := f.flights[r]
	if !joined {
		current = &flight{done: make(chan struct{})}
		f.flights[r] = current
	}
	f.mu.Unlock()
	if !joined {
		current.reply = f.askInTurn(ctx, f.choose(z), r)
		f.mu.Lock()
		delete(f.flights, r)
		f.mu.Unlock()
		close(current.done)
	}
	<-current.done
	if current.reply == nil {
		return nil
	}
	return current.reply.Copy()
}

// askInTurn moves on to the next server when one fails or is slow, and takes
// the first final answer from any of them.
func (f *forwarder) askInTurn(ctx context.Context, servers []netip.AddrPort, r request) (best *dns.Msg) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	replies := make(chan *dns.Msg, len(servers))
	for pending := 0; pending > 0 || len(servers) > 0 && ctx.Err() == nil; {
		if len(servers) > 0 && ctx.Err() == nil {
			server := servers[0]
			servers = servers[1:]
			pending++
			// Read here, ahead of the wait below, since the goroutine may start late.
			start := time.Now()
			attempts.Go(func() { replies <- f.attempt(ctx, server, r, start) })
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
	switch {
	case err == nil:
		f.answered(server)
	case ctx.Err() == nil || time.Since(start) >= f.patience:
		f.failed(server)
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
