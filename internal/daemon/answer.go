package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/daemon/counts"
	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// answer serves the control socket, beside the loop.
func (d *daemon) answer(ctx context.Context, request control.Request) control.Answer {
	var answer control.Answer
	var err error
	switch request.Verb {
	case control.Reload:
		if d.reload(ctx, request.Force) != nil {
			err = errors.New("the daemon is stopping")
		}
	case control.Rollback, control.RollbackSince:
		answer.Undone, err = d.rollback(ctx, request)
	}
	// Outside the reload's lock, so that a slow name delays no other reload.
	if err == nil && (request.Verb == control.Reload || answer.Undone != nil) {
		err = d.awaitLookups(ctx)
	}
	if err != nil {
		return control.Answer{Error: err.Error()}
	}

	shown := d.shown.Load()
	report := shown.report
	answer.Report = &report
	switch request.Verb {
	case control.Reload:
		excuseOutages(&report)
		report.Warnings = append(d.freshOutages(), report.Warnings...)
	case control.Rollback, control.RollbackSince:
		excuseOutages(&report)
	case control.History:
		d.history.Record(false)
		d.writer.Flush(ctx)
		answer = control.Answer{StateDir: d.started.StateDir, Unsaved: d.history.Unsaved()}
	case control.Inspect:
		// The command goes on to read the receipt.
		d.awaitReceipt(ctx)
		answer.Facts = &shown.facts
	case control.Drained:
		answer.Obstacles = shown.obstacles(request.Machine)
	case control.Status:
		report.Unavailable = d.unavailable()
		if request.Service == nil {
			for _, s := range shown.catalog.Services() {
				report.Services = append(report.Services, summary(shown, s))
			}
		} else if s := shown.catalog.Find(*request.Service); s != nil {
			report.Services = []control.Service{d.details(ctx, shown, s)}
		}
	default:
		return control.Answer{Error: fmt.Sprintf("the running daemon does not know %q: restart it", request.Verb)}
	}
	return answer
}

// excuseOutages makes warnings of the problems that concern neither the files nor the sync.
// A command fails for its report's problems, and a fix must be deployable during an outage.
func excuseOutages(report *control.Report) {
	own, others := []conditions.Condition{}, []conditions.Condition{}
	for _, p := range report.Problems {
		if effect := p.Code.Effect(); effect == conditions.Exposed || effect == conditions.LosesTraffic {
			others = append(others, p)
		} else {
			own = append(own, p)
		}
	}
	report.Problems, report.Warnings = own, append(others, report.Warnings...)
}

// reload reads the files now, and returns when the kernel has followed or failed to.
func (d *daemon) reload(ctx context.Context, force bool) error {
	d.reloading.Lock()
	defer d.reloading.Unlock()
	d.log.Info("reloading")
	if d.shown.Load().ready {
		systemd.Reloading()
		defer func() { systemd.Ready(d.shown.Load().statusLine()) }()
	}
	// A read that hangs is among the problems that the answer lists.
	if _, err := d.watcher.Reload(ctx, force); err != nil && !errors.Is(err, source.ErrStalled) {
		return err
	}
	await(ctx, refreshWait, d.names.Refresh())
	return d.awaitKernel(ctx)
}

// awaitKernel returns when the kernel has followed the files as they were last read, or failed to.
func (d *daemon) awaitKernel(ctx context.Context) error {
	done := make(chan struct{})
	select {
	case d.reloads <- done:
	case <-ctx.Done():
	}
	select {
	case <-done:
		d.syncer.AwaitMoves(ctx)
		d.awaitReceipt(ctx)
	case <-ctx.Done():
	}
	return ctx.Err()
}

// inUse returns the endpoints that take this node's new connections at some port.
func inUse(shown *snapshot, s *services.Service) map[*services.Endpoint]bool {
	used := map[*services.Endpoint]bool{}
	for _, e := range plan.InUse(s, shown.failing[s.Name], &shown.here) {
		used[e] = true
	}
	return used
}

func summary(shown *snapshot, s *services.Service) control.Service {
	failing := shown.failing[s.Name]
	one := control.Service{
		Name: s.Name, ClusterIPs: append([]netip.Addr{}, s.ClusterIPs...), ExternalName: s.ExternalName, Ports: []string{},
		EndpointCount: len(s.Endpoints), UsableCount: len(inUse(shown, s)), File: s.Origin.File, Line: s.Origin.Line,
	}
	if len(s.ClusterIPs) == 0 {
		one.ExternalIPs = s.MainAddresses()
	}
	for _, port := range s.Ports {
		one.Ports = append(one.Ports, port.String())
		if port.NodePort != 0 {
			one.NodePorts = append(one.NodePorts, services.Port{Protocol: port.Protocol, Port: port.NodePort}.String())
		}
	}
	for i := range s.Endpoints {
		if s.Fails(&s.Endpoints[i], failing) {
			one.FailingCount++
		}
	}
	return one
}

func (d *daemon) details(ctx context.Context, shown *snapshot, s *services.Service) control.Service {
	used, one := inUse(shown, s), summary(shown, s)
	one.HealthCheck = s.HealthCheck.Summary()
	if s.Proxied() {
		one.Balance, one.SourceAddress = s.Balance.String(), s.SourceAddress.String()
	}
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		line := control.Endpoint{
			Address: e.String(), IP: e.Address, Host: e.Host, Node: e.Node, State: e.State.String(),
			Weight: e.Share(), Backup: e.Backup, InUse: used[e], Maintenance: e.Maintenance,
		}
		if v, probed := d.checker.Status(s, e); probed {
			line.Health, line.Since, line.LastError = v.State.String(), v.Since, v.LastError
		} else if e.HealthCheck == services.Off {
			line.Health = "unchecked"
		}
		one.Endpoints = append(one.Endpoints, line)
	}
	shown.counted().Fill(ctx, s, &one)
	return one
}

func (s *snapshot) counted() counts.Source {
	return counts.Source{Catalog: s.catalog, Rules: s.rules}
}
