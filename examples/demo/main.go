// The demo has two parts. In a cluster, a service address times out under plain DNAT rules, and then
// stillproxy serves it through an edit and a typo. Then three servers with no Kubernetes share one address,
// and two of them die. It runs in private network namespaces, and leaves nothing behind.
// Start it as root with "make demo".
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"stillproxy/internal/testing/lab"
)

func main() {
	binary := flag.String("binary", "bin/stillproxy", "the program to show")
	example := flag.String("example", "examples/flannel", "the configuration that every node gets")
	flag.Parse()

	// The signals stay caught to the end, so that a second Ctrl-C cannot cut the clean-up short.
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	switch err := run(ctx, *binary, *example); {
	case errors.Is(err, context.Canceled):
		fmt.Println("\nInterrupted. The namespaces, daemons and files are gone.")
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
	fmt.Println("\nThe namespaces, daemons and files are gone. This machine's own network was never touched.")
}

func run(ctx context.Context, binary, example string) (err error) {
	backend := lab.NFT
	if _, missing := backend.Program(); missing != nil {
		backend = lab.Legacy
	}
	l, err := lab.New(lab.Options{Backend: backend, Binary: lab.Prebuilt(binary), OverlayMasquerade: true})
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(l.Close(), err) }() // A failed clean-up matters more than an interrupt.

	s := &screen{ctx: ctx}
	cluster, three := &story{screen: s, Lab: l, example: example}, &servers{screen: s, Lab: l}
	for _, scene := range []func(){
		cluster.introduce, cluster.timeOut, cluster.start, cluster.edit, cluster.typo, cluster.leave,
		three.start, three.loseEndpoint, three.loseHolder,
	} {
		if scene(); s.stopped() {
			break
		}
	}
	return s.err
}
