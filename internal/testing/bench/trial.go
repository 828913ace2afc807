package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
)

// steps are what is measured of each shape. After the first two, they are commands.
var steps = []string{"start", "change", "check", "render", "diff", "status", "doctor", "explain"}

// trial is one shape at one size, on a node of its own.
type trial struct {
	*node
	*catalog
	binary  string
	clock   *os.File // counts the processor time of the daemon and its children
	changes int
}

// measureShapes goes on after a trial that fails, and returns all such errors.
func measureShapes(o options, all *shapeResults) (failures error) {
	network, err := newNetwork(o.binary)
	if err != nil {
		return err
	}
	defer network.close()
	for i, shape := range shapes {
		// All else is divided by the plain shape, so that is always measured, and several times.
		runs := 1
		if i == 0 {
			runs = min(o.runs, 3)
		} else if !o.wantsShape(shape) {
			continue
		}
		for _, col := range o.backends {
			for _, n := range slices.Repeat([]int{shape.large / 10, shape.large}, runs) {
				id := trialID{shape.name, col, n}
				if err := runTrial(o, network, shape, id, all); err != nil {
					err = fmt.Errorf("%s, %d, %s: %w", shape.name, n, backendNames[col], err)
					log.Printf("%.1500s", err)
					failures = errors.Join(failures, fmt.Errorf("%.200s", err.Error()))
				}
			}
		}
	}
	return failures
}

func runTrial(o options, network *network, shape shape, id trialID, all *shapeResults) (err error) {
	began := time.Now()
	t := &trial{catalog: newCatalog(), binary: o.binary}
	shape.build(t.catalog, id.n)
	if t.node, err = network.newNode(id.column.backend()); err != nil {
		return err
	}
	defer t.close()
	t.patience = o.limit
	if err := t.prepare(network); err != nil {
		return err
	}
	var line string
	defer func() {
		_ = t.clock.Close()
		log.Printf("%s, %d, %s:%s; took %s", id.shape, id.n, backendNames[id.column], line, time.Since(began).Round(time.Second/10))
	}()
	for _, step := range steps {
		cost, failure := t.measure(step)
		all.add(id, step, t.size(), cost, failure)
		line += fmt.Sprintf(" %s %.3f", step, cost.Seconds())
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", step, failure))
		}
		if failure != nil && step == "start" {
			return err
		}
	}
	if t.perFile == 1 && id.n == shape.large && id.column == native {
		err = errors.Join(err, t.watchIdle(o.idle, all))
	}
	return err
}

func (t *trial) prepare(network *network) error {
	err := errors.Join(
		t.WriteSettings(t.settingsFile()),
		t.writeBystander(oldEndpoints),
		t.SetSysctls("net.ipv6.conf.all.forwarding=1", "net.bridge.bridge-nf-call-ip6tables=1"),
		t.Run("ip", "link", "set", "veth-pod", "type", "bridge_slave", "hairpin", "on"),
		t.AddAddress(lab.Bridge, netip.MustParsePrefix("fd00:20:ffff::1/64")),
		t.Run("ip", "route", "add", lab.PodRange6.String(), "dev", lab.Uplink),
		// The endpoints reply to clients and to sourceRange through this node.
		network.old.Run("ip", "route", "replace", "default", "via", t.address.String()),
	)
	for n := range 6 {
		err = errors.Join(err, t.AddAddress(lab.Uplink, netip.PrefixFrom(nth(sourceRange, 1+n), 32)))
	}
	return errors.Join(err, t.writeServices(t.SourceDir()))
}

// bystander is a plain service in a file of its own. Changing it is the unrelated change.
var bystander = netip.AddrPortFrom(nth(lab.ServiceRange, 100), 80)

func (t *trial) writeBystander(endpoints netip.Prefix) error {
	t.changes++
	return t.WriteSource("bystander.toml", fmt.Sprintf("[services.bystander]\ncluster_ip = %q\nports = 80\nendpoints = \"%s:%d\"\n",
		bystander.Addr(), nth(endpoints, t.changes), targetPort))
}

func (t *trial) measure(step string) (time.Duration, error) {
	last := t.services[len(t.services)-1]
	switch step {
	case "start":
		return t.start()
	case "change":
		return t.change()
	case "explain":
		return t.command(last.name, step, last.flow.String())
	case "render":
		return t.command(last.flow.Addr().String(), step)
	}
	return t.command("", step)
}

// start ends when a sample of the services answers, and the daemon has come to rest.
func (t *trial) start() (time.Duration, error) {
	run, err := t.gatedDaemon()
	if err != nil {
		return 0, err
	}
	if err := run.Close(); err != nil {
		return 0, err
	}
	for i := len(t.services) - 1; i >= 0; i -= 1 + len(t.services)/20 {
		if err := t.await(lab.TCP(t.services[i].flow.String()), "old", 1); err != nil {
			return t.used(), err
		}
	}
	return t.usedAtRest(), nil
}

// gatedDaemon starts a shell that becomes the daemon when the result is closed.
// The clock is attached in between, so that every thread and child inherits it.
// The times in /proc would be too coarse: those of children have steps of 10 ms.
func (t *trial) gatedDaemon() (io.Closer, error) {
	gate, opener, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer gate.Close()
	shell := t.Command("sh", "-c", `read -r line; exec "$0" run --config "$1"`, t.binary, t.Config())
	shell.Stdin = gate
	if os.Getenv("BENCH_LOGS") != "" {
		shell.Stderr = os.Stderr
	}
	if err := shell.Start(); err != nil {
		return nil, err
	}
	go func() { _ = shell.Wait() }()
	counter := unix.PerfEventAttr{Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_TASK_CLOCK, Bits: unix.PerfBitInherit}
	fd, err := unix.PerfEventOpen(&counter, shell.Process.Pid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("perf_event_open: %w", err)
	}
	t.clock = os.NewFile(uintptr(fd), "task clock")
	return opener, nil
}

func (t *trial) used() (cpu time.Duration) {
	if err := binary.Read(t.clock, binary.NativeEndian, &cpu); err != nil {
		panic(err)
	}
	return cpu
}

// usedAtRest waits until the daemon takes less than a twentieth of a core, or patience ends.
func (t *trial) usedAtRest() time.Duration {
	const look = 60 * time.Millisecond
	used := t.used()
	for range t.patience / look {
		before := used
		time.Sleep(look)
		if used = t.used(); used-before < look/20 {
			break
		}
	}
	return used
}

// change gives the least of three, as work that the daemon put off at its start can fall into any of them.
func (t *trial) change() (time.Duration, error) {
	var costs []time.Duration
	for _, host := range []string{"new", "old", "new"} {
		before := t.used()
		if err := t.writeBystander(map[string]netip.Prefix{"old": oldEndpoints, "new": newEndpoints}[host]); err != nil {
			return 0, err
		}
		if err := t.await(lab.TCP(bystander.String()), host, 1); err != nil {
			return t.used() - before, err
		}
		costs = append(costs, t.usedAtRest()-before)
	}
	return slices.Min(costs), nil
}

// command must exit with 0, and print the given text. Those that ask the daemon pay for its answer too.
func (t *trial) command(wanted string, args ...string) (time.Duration, error) {
	cmd, err := t.StillproxyCommand(args...)
	if err != nil {
		return 0, err
	}
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	before := t.used()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	defer time.AfterFunc(t.patience, func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }).Stop()
	err = cmd.Wait()
	cost := cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	if args[0] == "status" || args[0] == "doctor" {
		cost += t.used() - before
	}
	if err == nil && !strings.Contains(output.String(), wanted) {
		err = fmt.Errorf("the output lacks %q", wanted)
	}
	if err != nil {
		err = fmt.Errorf("%w: %.1000s", err, &output)
	}
	return cost, err
}

func (t *trial) watchIdle(period time.Duration, all *shapeResults) error {
	before := t.usedAtRest()
	time.Sleep(period)
	share := float64(t.used()-before) / float64(period)
	client := http.Client{Timeout: t.patience, Transport: &http.Transport{DialContext: t.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://127.0.0.1:10249/metrics")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	size, err := io.Copy(io.Discard, response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return errors.Join(err, errors.New("/metrics: "+response.Status))
	}
	all.idleFiles = fmt.Sprintf("With 10,000 files, `/metrics` has %d kB, and the idle daemon takes %s of a core.\n",
		size/1000, shareOfCore.format(share))
	return nil
}
