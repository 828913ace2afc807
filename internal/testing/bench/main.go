// Bench measures stillproxy beside kube-proxy, in one run and from the outside:
// a time ends when a real packet gets the new answer. It needs root, and works
// only inside network namespaces of its own. docs/performance.md has the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

type options struct {
	sizes         []int
	runs          int
	idle          time.Duration
	parts         []string
	binary, cache string
	kube          string // the directory of Kubernetes' programs; empty without them
	nft           string // the directory of an nft of version 1.1 or later; empty without one
	chart         string
}

func (o options) wants(part string) bool { return slices.Contains(o.parts, part) }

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
	sizes := flag.String("sizes", "1000,10000", "numbers of services")
	parts := flag.String("parts", "start,snapshot,change,etcd,connect,idle,repair,silent,extras,shapes,huge,kube-nftables", "what to measure")
	flag.IntVar(&o.runs, "runs", 5, "starts for each figure; there are three times as many changes")
	flag.DurationVar(&o.idle, "idle", 54*time.Second, "time for which idle daemons are watched")
	flag.StringVar(&o.binary, "binary", "bin/stillproxy", "the stillproxy to measure")
	flag.StringVar(&o.cache, "cache", ".cache/bench", "where the clusters' snapshots are kept between runs")
	flag.StringVar(&o.kube, "kube", ".cache/kube/bin", "directory of kube-proxy and kube-apiserver")
	flag.StringVar(&o.nft, "nft", ".cache/nft-1.1", "directory of an nft 1.1 or later, for kube-proxy's nftables mode")
	flag.StringVar(&o.chart, "chart", ".cache/bench/performance.svg", "where the chart goes")
	flag.Parse()
	for size := range strings.SplitSeq(*sizes, ",") {
		n, err := strconv.Atoi(size)
		if err != nil || n < servicesPerFile || n > maxServices {
			return o, fmt.Errorf("-sizes: %q is not a number from %d to %d", size, servicesPerFile, maxServices)
		}
		o.sizes = append(o.sizes, n)
	}
	slices.Sort(o.sizes)
	o.parts = strings.Split(*parts, ",")
	for _, path := range []*string{&o.binary, &o.cache, &o.kube, &o.nft} {
		if *path, err = filepath.Abs(*path); err != nil {
			return o, err
		}
	}
	if missing := missingKube(o.kube); missing != nil {
		log.Printf("Measuring stillproxy alone: %v. To compare with kube-proxy, install etcd and etcdctl, and run\n"+
			"  micromamba create -y -p .cache/kube -c conda-forge kubernetes-server=1.34.3 kubernetes-node=1.34.3", missing)
		o.kube = ""
	}
	if _, err := os.Stat(filepath.Join(o.nft, "nft")); err != nil {
		log.Printf("Leaving out kube-proxy's nftables mode: %v", err)
		o.nft = ""
	}
	if os.Geteuid() != 0 {
		return o, errors.New("the benchmark makes network namespaces, and needs root")
	}
	return o, os.MkdirAll(o.cache, 0o755)
}

func run(o options) error {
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
	go func() {
		for _, size := range o.sizes {
			if err := measureSize(o, size, &all); err != nil {
				done <- fmt.Errorf("%d services: %w", size, err)
				return
			}
		}
		done <- nil
	}()
	select {
	case <-interrupt:
		return errors.New("interrupted")
	case err = <-done:
	}
	fmt.Print(all.table())
	if err != nil {
		return err
	}
	log.Printf("The chart is %s", o.chart)
	return os.WriteFile(o.chart, all.chart(o.sizes[len(o.sizes)-1]), 0o644)
}
