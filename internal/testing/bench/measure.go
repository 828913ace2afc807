package main

import (
	"errors"
	"log"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// rest lets a proxy finish what follows a sync, and the kernel free an old
// namespace. It also outlasts kube-proxy's least time between syncs.
const rest = 1200 * time.Millisecond

// round is the measurements at one size. Contenders take turns, so that a slow
// minute of the machine hits all alike.
type round struct {
	options
	network  *network
	cluster  *cluster // nil without Kubernetes
	workload workload
	results  *results
	rand     *rand.Rand
	unmoved  []int
}

func measureSize(o options, size int, all *results) (err error) {
	r := &round{options: o, workload: usual(size), results: all, rand: rand.New(rand.NewPCG(1, 1))}
	r.unmoved = r.rand.Perm(size)
	if r.network, err = newNetwork(o.binary); err != nil {
		return err
	}
	defer r.network.close()
	columns := slices.Clone(ourColumns)
	if o.kube != "" {
		if r.cluster, err = startCluster(o, r.network, r.workload); err != nil {
			return err
		}
		columns = append(columns, kubeProxy)
		if o.wants("snapshot") {
			if err := r.starts(startFromSnapshot, r.workload, r.cluster.snapshot, max(o.runs-1, 1), ourColumns...); err != nil {
				return err
			}
		}
	}
	if o.wants("start") {
		if err := r.starts(start, r.workload, "", o.runs-1, columns...); err != nil {
			return err
		}
	}
	if err := r.whileRunning(columns); err != nil || !r.largest() {
		return err
	}
	for _, part := range []struct {
		wanted bool
		do     func() error
	}{
		{o.wants("snapshot") && o.kube != "", r.snapshotChanges},
		{o.wants("etcd") && o.kube != "", r.followEtcd},
		{o.wants("layouts"), r.layouts},
		{o.wants("huge"), r.hugeChanges},
		{o.wants(slowPart) && o.kube != "", r.kubeProxyOnNFTables},
	} {
		if part.wanted {
			err = errors.Join(err, part.do())
		}
	}
	return err
}

// changes starts contenders, and changes one endpoint at a time.
func (r *round) changes(started, changed measure, w workload, snapshot string, runs int, columns ...column) error {
	running, end, err := r.started(started, w, snapshot, columns...)
	defer end()
	if err != nil {
		return err
	}
	return r.inTurn(changed, runs, running, moveOne)
}

// snapshotChanges gives each contender the cluster as it then is.
func (r *round) snapshotChanges() (err error) {
	now := r.network.old.Path("now.db")
	for _, col := range ourColumns {
		err = errors.Join(err, r.cluster.save(now), r.changes(startFromSnapshot, changeSnapshot, r.workload, now, min(r.runs, 3), col))
	}
	return err
}

func (r *round) hugeChanges() error {
	return r.changes(startHuge, changeHuge, usual(hugeServices), "", r.changeRuns(), native)
}

func (r *round) kubeProxyOnNFTables() error {
	running, end, err := r.started(start, r.workload, "", kubeProxyNFT)
	defer end()
	if err == nil {
		err = r.inTurn(change, r.runs, running, moveOne)
	}
	if err == nil {
		resident, _, _ := running[0].usage()
		r.note(memory, kubeProxyNFT, resident)
	}
	return err
}

func (r *round) largest() bool { return r.workload.services == r.sizes[len(r.sizes)-1] }

func (r *round) extras() bool { return r.wants("extras") && r.largest() }

func (r *round) note(m measure, col column, value float64) {
	r.results.add(m, r.workload.services, col, value)
}

func (r *round) noteTime(m measure, c *contender, do func() (time.Duration, error)) error {
	time.Sleep(rest)
	took, err := do()
	if err == nil {
		log.Printf("%d services, %s: %s: %s", c.workload.services, columnNames[c.column], m.name, took.Round(100*time.Microsecond))
		r.note(m, c.column, took.Seconds())
	}
	return err
}

// started returns running contenders, and a function that ends them.
func (r *round) started(m measure, w workload, snapshot string, columns ...column) (running []*contender, end func(), err error) {
	end = func() {
		for _, c := range running {
			c.close()
		}
	}
	for _, col := range columns {
		c, err := newContender(r.network, col, w, r.cluster, snapshot)
		if err != nil {
			return running, end, err
		}
		running = append(running, c)
		if err := r.noteTime(m, c, c.timeStart); err != nil {
			return running, end, err
		}
	}
	return running, end, nil
}

func (r *round) starts(m measure, w workload, snapshot string, runs int, columns ...column) error {
	for range runs {
		for _, col := range columns {
			_, end, err := r.started(m, w, snapshot, col)
			if end(); err != nil {
				return err
			}
		}
	}
	return nil
}

// next returns a service that has not moved yet.
func (r *round) next() (service int) {
	service, r.unmoved = r.unmoved[0], r.unmoved[1:]
	return service
}

func (r *round) inTurn(m measure, runs int, running []*contender, do func(c *contender, service int) (time.Duration, error)) error {
	for range runs {
		service := r.next()
		for _, c := range running {
			if err := r.noteTime(m, c, func() (time.Duration, error) { return do(c, service) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func moveOne(c *contender, service int) (time.Duration, error) { return c.timeMove(service) }

func (r *round) whileRunning(columns []column) error {
	running, end, err := r.started(start, r.workload, "", columns...)
	defer end()
	if err == nil && r.wants("change") {
		err = r.inTurn(change, r.changeRuns(), running, moveOne)
	}
	if err == nil && r.wants("idle") {
		err = r.watchIdle(running)
	}
	if err == nil && r.wants("connect") {
		err = r.connects(connect, running, func(*contender) netip.AddrPort { return serviceFlow(r.rand.IntN(r.workload.services)).To })
	}
	if err == nil && r.wants("repair") && r.largest() {
		err = r.repairs(running)
	}
	if err == nil && r.wants("silent") {
		err = r.besideSilence(running)
	}
	if err != nil || !r.extras() {
		return err
	}
	if err := r.inTurn(restart, min(r.runs, 3), running, (*contender).timeRestart); err != nil {
		return err
	}
	for first := 0; first < 3*manyServices && first+manyServices <= r.workload.services; first += manyServices {
		var many []int
		for i := first; i < first+manyServices; i++ {
			if !running[0].moved[i] {
				many = append(many, i)
			}
		}
		// The cluster keeps these moves, so they go last.
		slices.SortStableFunc(r.unmoved, func(a, b int) int { return min(b/(first+manyServices), 1) - min(a/(first+manyServices), 1) })
		for _, c := range running {
			err = errors.Join(err, r.noteTime(changeMany, c, func() (time.Duration, error) { return c.timeMove(many...) }))
		}
	}
	return err
}

// repairs measures stillproxy alone, for which the time is a promise.
func (r *round) repairs(running []*contender) error {
	ours := slices.DeleteFunc(slices.Clone(running), func(c *contender) bool { return c.column == kubeProxy })
	by := func(iptables, nftables string) func(*contender, int) (time.Duration, error) {
		return func(c *contender, _ int) (time.Duration, error) {
			if c.column == native {
				return c.timeRepair(nftables)
			}
			return c.timeRepair(iptables)
		}
	}
	if err := r.inTurn(flushed, min(r.runs, 3), ours, by("iptables -w -t nat -F", "nft flush table ip stillproxy")); err != nil {
		return err
	}
	return r.inTurn(replaced, min(r.runs, 3), ours, by(`printf '*nat\nCOMMIT\n' | iptables-restore -w`, "nft flush ruleset"))
}

func (r *round) watchIdle(running []*contender) error {
	log.Printf("%d services: watching idle proxies for %s", r.workload.services, r.idle)
	time.Sleep(3 * rest)
	before, began := make([]time.Duration, len(running)), time.Now()
	for i, c := range running {
		_, before[i], _ = c.usage()
	}
	const looks = 9
	for look := range looks {
		time.Sleep(r.idle / looks)
		for i, c := range running {
			resident, cpu, err := c.usage()
			if err != nil {
				return err
			}
			if r.note(memory, c.column, resident); look == looks-1 {
				r.note(idle, c.column, float64(cpu-before[i])/float64(time.Since(began)))
			}
		}
	}
	return nil
}

// connects adds a host whose whole rule set is one DNAT rule.
func (r *round) connects(m measure, running []*contender, target func(*contender) netip.AddrPort) error {
	plain, err := newContender(r.network, oneRule, r.workload, nil, "")
	if err != nil {
		return err
	}
	defer plain.close()
	for range 40 {
		for _, c := range append([]*contender{plain}, running...) {
			err := c.pod.Do(func() error {
				for range 50 {
					to := serviceFlow(r.rand.IntN(r.workload.services)).To
					if c != plain {
						to = target(c)
					}
					took, err := timeConnect(to)
					if err != nil {
						return err
					}
					r.note(m, c.column, took.Seconds())
				}
				return nil
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// timeConnect uses the bare system call, so that Go's poller is not measured.
func timeConnect(to netip.AddrPort) (time.Duration, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(socket) }()
	_ = unix.SetsockoptLinger(socket, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	began := time.Now()
	err = unix.Connect(socket, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
	if errors.Is(err, unix.EINTR) {
		return timeConnect(to)
	}
	return time.Since(began), err
}

const (
	hugeServices  = 100_000
	manyServices  = 1000
	manyEndpoints = 5000
	manyNodePorts = 2000
)

// layouts measures stillproxy alone, on inputs that stress one part each.
func (r *round) layouts() error {
	oneFile, nodePorts := r.workload, r.workload
	oneFile.perFile, nodePorts.nodePorts = oneFile.services, min(manyNodePorts, nodePorts.services)
	for _, shape := range []struct {
		start    measure
		workload workload
		then     func(running []*contender) error
	}{
		{startOneFile, oneFile, func(running []*contender) error { return r.inTurn(changeOneFile, r.runs, running, moveOne) }},
		{startWide, workload{services: 1, endpoints: manyEndpoints, perFile: 1}, func(running []*contender) error {
			return r.connects(connectWide, running, func(*contender) netip.AddrPort { return serviceFlow(0).To })
		}},
		{startNodePorts, nodePorts, func(running []*contender) error {
			return r.connects(connectNodePort, running, func(c *contender) netip.AddrPort {
				return netip.AddrPortFrom(c.address, uint16(firstNodePort+r.rand.IntN(nodePorts.nodePorts)))
			})
		}},
	} {
		running, end, err := r.started(shape.start, shape.workload, "", ourColumns...)
		if err == nil {
			err = shape.then(running)
		}
		if end(); err != nil {
			return err
		}
	}
	return nil
}
