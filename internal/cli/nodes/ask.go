// Package nodes asks the daemon of every node how it is, and compares the answers.
package nodes

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
)

const (
	// atOnce stays below the kernel's usual limit of 1,024 neighbours.
	atOnce    = 500
	maxAnswer = 128 << 10 // with thousands of floating addresses
	maxField  = 64
	// pause lies between two rounds of a wait.
	pause = 500 * time.Millisecond
)

// The states of a node that has not told its own.
const (
	Down       control.State = "down"
	Firewalled control.State = "firewalled"
)

// Options say what to ask for.
type Options struct {
	Expect  string        // the revision that every node must have; empty for any one
	AtLeast int64         // the source revision that every node must have reached; revisions may then differ
	Wait    time.Duration // how long to go on asking until all is well
	Timeout time.Duration // for one node's answer

	dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Row is what one node answered just now, or why it did not. Its texts hold no
// control characters.
type Row struct {
	control.Node
	Address string `json:"address"`
	// Problem is empty for a node that is ok and has the right revision.
	Problem string `json:"problem,omitempty"`
	// Codes names each part of Problem, for scripts.
	Codes []conditions.Code `json:"problem_codes,omitempty"`

	age string // of the last sync, by the node's own clock
}

// Survey asks all nodes, again and again while it may wait. Every round asks
// every node, so no row is older than the last one.
func Survey(ctx context.Context, targets []Target, o Options) *Report {
	if o.dial == nil {
		o.dial = dial
	}
	for end := time.Now().Add(o.Wait); ; {
		rows := make([]Row, len(targets))
		var asking errgroup.Group
		asking.SetLimit(atOnce)
		for i, target := range targets {
			asking.Go(func() error {
				rows[i] = o.ask(ctx, target)
				return nil
			})
		}
		_ = asking.Wait() // failures are in the rows
		report := compare(rows, o)
		if report.OK || !time.Now().Before(end) {
			return report
		}
		time.Sleep(min(pause, time.Until(end)))
	}
}

func (o Options) ask(ctx context.Context, target Target) Row {
	ctx, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	row := Row{Address: target.Address}
	node, clock, err := o.fetch(ctx, target.Address)
	if err != nil {
		row.Node.Node = plain(target.Name)
		row.State, row.Problem = diagnose(err, target.Address, o.Timeout)
		row.Codes = []conditions.Code{conditions.Code(row.State)}
		return row
	}
	row.Node = node
	row.Node.Node, row.Version, row.Revision = plain(node.Node), plain(node.Version), plain(node.Revision)
	row.State = control.State(plain(string(node.State)))
	row.Settings = map[string]string{}
	for key, value := range node.Settings {
		row.Settings[plain(key)] = printable(value, 4*maxField)
	}
	if !node.LastSync.IsZero() {
		row.age = max(0, clock.Sub(node.LastSync)).Round(time.Second).String() + " ago"
	}
	return row
}

var errForeign = errors.New("the answer is not stillproxy's")

// fetch returns what a node says, and the time on its clock. It follows no redirect and uses no proxy.
func (o Options) fetch(ctx context.Context, address string) (node control.Node, clock time.Time, err error) {
	conn, err := o.dial(ctx, "tcp", address)
	if err != nil {
		return
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	fmt.Fprintf(conn, "GET /node HTTP/1.0\r\nHost: %s\r\n\r\n", address) // the read meets any error too
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxAnswer)), nil)
	if err != nil {
		return
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return
	}
	err = json.Unmarshal(body, &node)
	incomplete := node.State == "" || node.State == control.OK && node.Revision == ""
	if err != nil || incomplete || response.StatusCode != http.StatusOK {
		return node, clock, fmt.Errorf("%w (HTTP status %d)", errForeign, response.StatusCode)
	}
	if clock, err = http.ParseTime(response.Header.Get("Date")); err != nil {
		clock = time.Now()
	}
	return node, clock, nil
}

// diagnose says why a node gave no answer, and what to do about it.
func diagnose(err error, address string, timeout time.Duration) (control.State, string) {
	_, port, _ := net.SplitHostPort(address)
	var nameErr *net.DNSError
	switch {
	case errors.Is(err, errFirewall):
		return Firewalled, fmt.Sprintf("a firewall rejects the port; on the node, run: firewall-cmd --permanent --add-port=%[1]s/tcp && firewall-cmd --reload "+
			"(without firewalld: %[2]s -I INPUT -p tcp --dport %[1]s -j ACCEPT)", port, firewallTool(address))
	case errors.Is(err, syscall.ECONNREFUSED):
		return Down, "the host is up, but the daemon is not running or not on port " + port + "; on the node, run: systemctl status stillproxy"
	case errors.Is(err, errForeign):
		return Down, err.Error() + "; another program, such as kube-proxy, holds port " + port
	case errors.As(err, &nameErr):
		return Down, "the name does not resolve; give the node's address"
	case errors.Is(err, context.DeadlineExceeded), os.IsTimeout(err):
		return Down, "no answer within " + timeout.String() + "; the host is off, or a firewall drops port " + port
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return Down, "the host cannot be reached; it is off, or there is no route to it"
	}
	return Down, "no valid answer: " + printable(err.Error(), 3*maxField)
}

func firewallTool(address string) string {
	if strings.HasPrefix(address, "[") {
		return "ip6tables"
	}
	return "iptables"
}

// plain makes a field of an answer safe for a terminal and a table.
func plain(text string) string { return printable(text, maxField) }

func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if !strconv.IsPrint(r) {
			return '?'
		}
		return r
	}, fmt.Sprintf("%.*s", limit, text))
}
