// Bench measures stillproxy beside kube-proxy, in one run and from the outside:
// a time ends when a real packet gets the new answer. It needs root, and works
// only inside network namespaces of its own. docs/performance.md has the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	usualParts = "start,snapshot,change,etcd,connect,idle,repair,silent,extras,layouts,huge,shapes"
	slowPart   = "kube-nftables"
)

type options struct {
	sizes         []int
	runs          int
	idle          time.Duration
	parts         []string
	binary, cache string
	kube          string // the directory of Kubernetes' programs; empty without them
	nft           string // the directory of an nft of version 1.1 or later
	chart         string
	shapes        []string // nil for all
	backends      []column // for the shapes
	limit         time.Duration
	inputs        string
}

func (o options) wants(part string) bool { return slices.Contains(o.parts, part) }

func (o options) wantsShape(s shape) bool {
	return o.shapes == nil || slices.Contains(o.shapes, s.name)
}

// compares tells whether any part is wanted but the shapes, which need no cluster.
func (o options) compares() bool { return !slices.Equal(o.parts, []string{"shapes"}) }

func (o options) changeRuns() int { return 2*o.runs + 1 }

func main() {
	log.SetFlags(log.Ltime)
	o, err := parseOptions()
	if err == nil {
		err = run(o)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func parseOptions() (o options, err error) {
	sizes := flag.String("sizes", "10000", "numbers of services")
	parts := flag.String("parts", usualParts, "what to measure; there is also "+slowPart)
	flag.IntVar(&o.runs, "runs", 5, "starts for each figure; there are twice as many changes, and one more")
	flag.DurationVar(&o.idle, "idle", 30*time.Second, "time for which idle daemons are watched; best a multiple of sync_period")
	flag.StringVar(&o.binary, "binary", "bin/stillproxy", "the stillproxy to measure")
	flag.StringVar(&o.cache, "cache", ".cache/bench", "where the clusters' snapshots are kept between runs")
	flag.StringVar(&o.kube, "kube", ".cache/kube/bin", "directory of kube-proxy and kube-apiserver")
	flag.StringVar(&o.nft, "nft", ".cache/nft-1.1", "directory of an nft 1.1 or later, for kube-proxy's nftables mode")
	flag.StringVar(&o.chart, "chart", ".cache/bench/performance.svg", "where the chart goes")
	var names []string
	for _, s := range shapes {
		names = append(names, s.name)
	}
	flag.Func("shape", "only these shapes beside the plain one: "+strings.Join(names, ","), func(list string) (err error) {
		o.shapes, err = choose(list, names)
		return err
	})
	backends := flag.String("backends", "legacy,nft,nftables", "where the shapes are measured")
	flag.DurationVar(&o.limit, "limit", time.Minute, "how long one step of a shape may take")
	flag.StringVar(&o.inputs, "inputs", "", "measure nothing, but write the shapes' files into this directory")
	flag.Parse()
	chosen, err := choose(*backends, slices.Sorted(maps.Values(backendNames)))
	if err != nil {
		return o, fmt.Errorf("-backends: %w", err)
	}
	o.backends = slices.DeleteFunc(slices.Clone(ourColumns), func(c column) bool { return !slices.Contains(chosen, backendNames[c]) })
	for size := range strings.SplitSeq(*sizes, ",") {
		n, err := strconv.Atoi(size)
		if err != nil || n < servicesPerFile || n > maxServices {
			return o, fmt.Errorf("-sizes: %q is not a number from %d to %d", size, servicesPerFile, maxServices)
		}
		o.sizes = append(o.sizes, n)
	}
	slices.Sort(o.sizes)
	if o.parts, err = choose(*parts, strings.Split(usualParts+","+slowPart, ",")); err != nil {
		return o, fmt.Errorf("-parts: %w", err)
	}
	for _, path := range []*string{&o.binary, &o.cache, &o.kube, &o.nft} {
		if *path, err = filepath.Abs(*path); err != nil {
			return o, err
		}
	}
	if missing := missingKube(o.kube); missing != nil && o.compares() {
		log.Printf("Measuring stillproxy alone: %v. To compare with kube-proxy, install etcd and etcdctl, and run\n"+
			"  micromamba create -y -p .cache/kube -c conda-forge kubernetes-server=1.34.3 kubernetes-node=1.34.3", missing)
		o.kube = ""
	}
	if _, err := os.Stat(filepath.Join(o.nft, "nft")); err != nil && o.wants(slowPart) {
		return o, fmt.Errorf("kube-proxy's nftables mode needs an nft of version 1.1 or later in -nft: %w", err)
	}
	if os.Geteuid() != 0 {
		return o, errors.New("the benchmark makes network namespaces, and needs root")
	}
	return o, errors.Join(os.MkdirAll(o.cache, 0o755), os.MkdirAll(filepath.Dir(o.chart), 0o755))
}

// choose splits a list with commas, of which every word must be known.
func choose(list string, known []string) ([]string, error) {
	chosen := strings.Split(list, ",")
	for _, word := range chosen {
		if !slices.Contains(known, word) {
			return nil, fmt.Errorf("%q is none of %s", word, strings.Join(known, ", "))
		}
	}
	return chosen, nil
}

func measureAll(o options, all *results, shaped *shapeResults) (err error) {
	if o.compares() {
		for _, size := range o.sizes {
			if failure := measureSize(o, size, all); failure != nil {
				err = errors.Join(err, fmt.Errorf("%d services: %w", size, failure))
			}
		}
	}
	if o.wants("shapes") {
		err = errors.Join(err, measureShapes(o, shaped))
	}
	return err
}

// describeMachine says what the figures were taken on.
func describeMachine(o options) string {
	const script = `sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo; echo "$(nproc) cores"; uname -sr; iptables --version; "$0" version`
	facts, _ := exec.Command("sh", "-c", script, o.binary).Output()
	return strings.ReplaceAll(strings.TrimSpace(string(facts)), "\n", ", ") + "\n"
}

func run(o options) error {
	if o.inputs != "" {
		return writeInputs(o)
	}
	// Namespaces and children end with this process. Only files need removing.
	scratch, err := os.MkdirTemp("", "stillproxy-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if err := os.Setenv("TMPDIR", scratch); err != nil {
		return err
	}
	interrupt, done := make(chan os.Signal, 1), make(chan error, 1)
	signal.Notify(interrupt, os.Interrupt, syscall.SIGTERM)
	var all results
	var shaped shapeResults
	go func() { done <- measureAll(o, &all, &shaped) }()
	select {
	case <-interrupt:
		return errors.New("interrupted")
	case err = <-done:
	}
	fmt.Print(describeMachine(o), all.table(), all.headline(), shaped.tables())
	if all.sizes == nil {
		return err
	}
	log.Printf("The chart is %s", o.chart)
	return errors.Join(err, os.WriteFile(o.chart, all.chart(o.sizes[len(o.sizes)-1]), 0o644))
}
