package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"stillproxy/internal/testing/lab"
)

// column names a contender in the results.
type column int

const (
	kubeProxy column = iota
	onLegacy
	onNFT
	native
	oneRule
	kubeProxyNFT
)

var columnNames = [...]string{
	"kube-proxy, iptables-legacy", "stillproxy, iptables-legacy", "stillproxy, iptables-nft", "stillproxy, nftables", "one NAT rule", "kube-proxy, nftables",
}

var ourColumns = []column{onLegacy, onNFT, native}

func (c column) isKubeProxy() bool { return c == kubeProxy || c == kubeProxyNFT }

func (c column) backend() lab.Backend {
	return cmp.Or(map[column]lab.Backend{onNFT: lab.NFT, native: lab.Native}[c], lab.Legacy)
}

// contender is one proxy on a node of its own.
type contender struct {
	*node
	column   column
	workload workload
	cluster  *cluster // kube-proxy's source
	snapshot string   // our source, unless that is TOML
	process  *lab.Cmd
	moved    map[int]bool
}

// newContender prepares a node and its input: a snapshot, if one is named, or else TOML files.
func newContender(s *network, col column, w workload, cl *cluster, snapshot string) (*contender, error) {
	n, err := s.newNode(col.backend())
	if err != nil {
		return nil, err
	}
	c := &contender{node: n, column: col, workload: w, cluster: cl, snapshot: snapshot, moved: map[int]bool{}}
	switch {
	case col.isKubeProxy():
		err = cl.addNode(n)
	case col == oneRule:
		err = n.Run("iptables", "-t", "nat", "-A", "PREROUTING", "-d", lab.ServiceRange.String(), "-p", "tcp",
			"-j", "DNAT", "--to-destination", fmt.Sprintf("%s:%d", nth(oldEndpoints, 1), targetPort))
	case snapshot != "":
		err = n.CopySource(snapshot)
	default:
		for file := 0; file*w.perFile < w.services; file++ {
			err = errors.Join(err, n.WriteSource(w.file(file, nil)))
		}
	}
	return c, err
}

func (c *contender) launch() (err error) {
	if c.column.isKubeProxy() {
		c.process = c.cluster.proxyCommand(c.node, c.column)
	} else if c.process, err = c.StillproxyCommand("run"); err != nil {
		return err
	}
	if os.Getenv("BENCH_LOGS") != "" {
		c.process.Stderr = os.Stderr
	}
	return c.process.Start()
}

func (c *contender) stop() {
	_ = c.process.Process.Signal(syscall.SIGTERM)
	_ = c.process.Wait()
}

// timeStart ends when the first and the last service answer.
func (c *contender) timeStart() (time.Duration, error) {
	began := time.Now()
	err := c.launch()
	if err == nil {
		err = errors.Join(c.await(serviceFlow(c.workload.services-1), "old", 1), c.await(serviceFlow(0), "old", 1))
	}
	took := time.Since(began)
	if err == nil {
		err = c.expectAll(c.workload)
	}
	return took, err
}

// prepareMove does beforehand what is not the proxy's work. The result replaces
// one endpoint of each service, by renaming files or by calling the API.
func (c *contender) prepareMove(services []int) (commit func() error, err error) {
	if c.column.isKubeProxy() {
		return func() error { return c.cluster.move(c.workload, services) }, nil
	}
	if c.snapshot != "" {
		draft := c.Path("draft.db")
		err := errors.Join(c.cluster.move(c.workload, services), c.cluster.save(draft))
		return func() error { return os.Rename(draft, filepath.Join(c.SourceDir(), filepath.Base(c.snapshot))) }, err
	}
	files := map[int]bool{}
	for _, i := range services {
		c.moved[i], files[i/c.workload.perFile] = true, true
	}
	var names []string
	for file := range files {
		name, text := c.workload.file(file, c.moved)
		names, err = append(names, name), errors.Join(err, os.WriteFile(c.Path(name), []byte(text), 0o644))
	}
	return func() (err error) {
		for _, name := range names {
			err = errors.Join(err, os.Rename(c.Path(name), filepath.Join(c.SourceDir(), name)))
		}
		return err
	}, err
}

// awaitMoved takes a burst of flows, as the new endpoint gets only its share.
func (c *contender) awaitMoved(services []int) error {
	for i := len(services) - 1; i >= 0; i -= servicesPerFile - 1 {
		if err := c.await(serviceFlow(services[i]), "new", min(c.workload.endpoints, 2)); err != nil {
			return err
		}
	}
	return nil
}

func (c *contender) timeMove(services ...int) (time.Duration, error) {
	commit, err := c.prepareMove(services)
	if err != nil {
		return 0, err
	}
	// Writing the file has left the disk and the cores busy.
	time.Sleep(rest / 5)
	began := time.Now()
	if err = commit(); err == nil {
		err = c.awaitMoved(services)
	}
	return time.Since(began), err
}

// timeRestart ends when a change made while the proxy was down takes effect.
func (c *contender) timeRestart(service int) (time.Duration, error) {
	c.stop()
	commit, err := c.prepareMove([]int{service})
	if err = errors.Join(err, commit()); err != nil {
		return 0, err
	}
	began := time.Now()
	if err = c.launch(); err == nil {
		err = c.awaitMoved([]int{service})
	}
	return time.Since(began), err
}

// timeRepair runs from the end of a script that removes the rules until the first service answers again.
func (c *contender) timeRepair(script string) (time.Duration, error) {
	if _, err := c.Shell(script); err != nil {
		return 0, err
	}
	began := time.Now()
	err := c.await(serviceFlow(0), "old", 1)
	return time.Since(began), err
}

// usage returns the proxy's resident bytes, and the processor time of it and its finished children.
func (c *contender) usage() (resident float64, cpu time.Duration, err error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", c.process.Process.Pid))
	if err != nil {
		return 0, 0, err
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	field := func(number int) int { n, _ := strconv.Atoi(fields[number-3]); return n }
	// The threads' own times are exact, where the sum in stat has steps of 10 ms.
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", c.process.Process.Pid))
	for _, path := range threads {
		var ran time.Duration
		text, _ := os.ReadFile(path)
		_, _ = fmt.Sscan(string(text), &ran)
		cpu += ran
	}
	const tick = 10 * time.Millisecond
	return float64(field(24) * os.Getpagesize()), cpu + time.Duration(field(16)+field(17))*tick, nil
}
