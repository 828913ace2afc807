package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"stillproxy/internal/conditions"
	"stillproxy/internal/inspect/explain"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// question is what the command line of explain or trace asks.
type question struct {
	address  netip.AddrPort // or else:
	service  services.Name
	port     string
	protocol *services.Protocol // nil where none was named

	origin  explain.Origin
	probe   bool
	timeout time.Duration

	from      string // as it was typed
	udp, sctp bool
}

func explainCommand(a *app) *cobra.Command {
	var q question
	cmd := &cobra.Command{
		Use:   "explain ADDRESS:PORT|SERVICE[:PORT]",
		Short: "Follow one packet through the live kernel",
		Long: `Follow the first packet of a new connection through this host's routes, our
rules and everyone's in iptables, and its reply back. Say where it ends and why.
The daemon need not run. A SERVICE stands for each of its ports.

With --probe it also connects to the address and to each endpoint, says which
part fails, and then exits 1. Only --probe changes anything: while it connects,
it adds the nftables table of "stillproxy trace", to see what is dropped.`,
		Example: `  stillproxy explain 172.21.145.28:5000 --probe
  stillproxy explain shop/web --from 172.20.10.66
  stillproxy explain 10.62.66.223:30080 --from 192.0.2.7
  stillproxy explain 172.21.0.10:53 --udp --netns 4711 --probe`,
		Args:              oneTarget,
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) error {
			if q.timeout <= 0 {
				return usageError("--timeout takes a positive duration, such as 2s")
			}
			if cmd.Flags().Changed("netns") && q.origin.PID <= 0 {
				return usageError("--netns takes the ID of a running process; a stopped container has 0")
			}
			if err := q.parse(cmd, args[0]); err != nil {
				return usageError("%w", err)
			}
			if err := needRoot("explain"); err != nil {
				return err
			}
			flows, err := q.answer(cmd.Context(), a)
			if err != nil {
				return err
			}
			fails := slices.ContainsFunc(flows, func(f *explain.Flow) bool { return f.Probe != nil && f.Probe.Fault != "" })
			return a.show(map[string]any{"flows": flows}, !fails, func(out *screen.Screen) {
				// What is not a terminal has no width, and keeps each line whole for grep.
				width, _, _ := term.GetSize(int(a.stdout.Fd()))
				for i, flow := range flows {
					if i > 0 {
						out.Line("")
					}
					flow.Print(out, width)
				}
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&q.from, "from", "", "the source `IP`: a pod's, an outside client's, or one of this host's")
	flags.IntVar(&q.origin.PID, "netns", 0, "start in the network namespace of the process with this `PID`")
	flags.BoolVar(&q.udp, "udp", false, "follow a UDP packet; of a SERVICE, only its UDP ports")
	flags.BoolVar(&q.sctp, "sctp", false, "the same for SCTP")
	flags.BoolVar(&q.probe, "probe", false, "also connect to the address and to each endpoint")
	flags.DurationVar(&q.timeout, "timeout", 2*time.Second, "how long one probe waits")
	a.offerJSON(cmd)
	return cmd
}

func oneTarget(_ *cobra.Command, args []string) error {
	if len(args) != 1 {
		return errors.New("give one ADDRESS:PORT or one SERVICE")
	}
	return nil
}

func (q *question) parse(cmd *cobra.Command, target string) error {
	target = strings.TrimSpace(target)
	switch {
	case q.udp && q.sctp:
		return errors.New("give either --udp or --sctp")
	case q.udp:
		q.protocol = new(services.UDP)
	case q.sctp:
		q.protocol = new(services.SCTP)
	}
	if cmd.Flags().Changed("from") {
		addr, err := netip.ParseAddr(strings.Trim(q.from, " []"))
		if err != nil || addr.IsUnspecified() || addr.IsLoopback() || addr.IsMulticast() || addr.Zone() != "" {
			return fmt.Errorf("--from takes one client's address, such as 172.20.10.66, and %.60q is none", q.from)
		}
		q.origin.Address = addr.Unmap()
	}
	// "53/udp" is how service files, and this command itself, spell a port.
	if cut := strings.LastIndexByte(target, '/'); cut > 0 && strings.Contains(target[:cut], ":") {
		protocol, err := services.ParseProtocol(target[cut+1:])
		if err != nil || q.protocol != nil && *q.protocol != protocol {
			return fmt.Errorf("%.60q: after the port comes one protocol, such as /udp", target)
		}
		target, q.protocol = target[:cut], &protocol
	}
	if address, err := netip.ParseAddrPort(target); err == nil {
		q.address = netip.AddrPortFrom(address.Addr().Unmap(), address.Port())
		if addr := q.address.Addr(); address.Port() == 0 || addr.IsUnspecified() || addr.IsMulticast() || addr.Zone() != "" {
			return fmt.Errorf("%.60q is not an address and port that a service can have", target)
		}
		if q.origin.Address.IsValid() && q.origin.Address.Is4() != q.address.Addr().Is4() {
			return fmt.Errorf("--from %s and %s are of different IP versions", q.origin.Address, q.address)
		}
		return nil
	}
	name, port, _ := strings.Cut(strings.ToLower(target), ":")
	service, err := services.ParseName(name)
	if err != nil || strings.Contains(port, ":") {
		return fmt.Errorf("%.60q is neither ADDRESS:PORT, such as 172.21.0.1:443 or [fd00::1]:443, nor a service, such as shop/web", target)
	}
	q.service, q.port = service, port
	return nil
}

func (q *question) answer(ctx context.Context, a *app) ([]*explain.Flow, error) {
	kernel := tracer.NewKernel(ctx)
	if q.address.Addr().Is6() || q.origin.Address.Is6() {
		kernel.Prefetch(services.IPv6)
	} else {
		kernel.Prefetch(services.IPv4)
	}
	served := a.served(ctx)
	in, _ := a.active(ctx, served)
	if problems, _ := conditions.Split(in.sources.Conditions); len(problems) > 0 {
		a.complain("warning: the files have %s, and the kernel's rules are followed all the same; the first is %v", screen.Count(len(problems), "problem"), problems[0])
	}
	explainer, err := explain.New(kernel, in.Input, served.catalog, q.origin)
	if err != nil {
		return nil, err
	}
	defer explainer.Close()
	if q.probe && !explainer.CanProbe() {
		return nil, usageError("--probe cannot send from %s, which is not this host's address: for a container, use --netns PID", q.origin.Address)
	}
	targets := []tracer.Target{{To: q.address}}
	if !q.address.IsValid() {
		if targets, err = explainer.Targets(q.service, q.port, q.protocol); err != nil {
			return nil, err
		}
	} else if q.protocol != nil {
		targets[0].Protocol = *q.protocol
	}
	flows := make([]*explain.Flow, len(targets))
	for i, target := range targets {
		if flows[i], err = explainer.Explain(target); err != nil {
			return nil, err
		}
	}
	if !q.probe {
		return flows, nil
	}
	if err := explainer.Probe(ctx, flows, q.timeout); err != nil {
		return nil, err
	}
	var held []netip.Addr
	if served.daemon != nil {
		held = served.daemon.Announced
	}
	return flows, explainer.JudgeOutsiders(ctx, flows, held)
}
