package lab

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// The main thread stands for the whole process in /proc/self and never exits, so it must not
// become a namespace's resident thread. Locking it to the main goroutine keeps others off it.
func init() { runtime.LockOSThread() }

const threadNamespace = "/proc/thread-self/ns/net"

var errClosed = errors.New("the lab host is closed")

// A namespace is held by an open file and by one resident thread, which starts every child.
// The kernel sends Pdeathsig when the parent thread ends, not the parent process, so children
// need a thread that lives exactly as long as the namespace.
type namespace struct {
	file *os.File
	jobs chan func()
	done chan struct{}
}

func newNamespace(hostname string) (*namespace, error) {
	ns := &namespace{jobs: make(chan func()), done: make(chan struct{})}
	made := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with this goroutine.
		err := ns.unshare(hostname)
		made <- err
		for err == nil {
			select {
			case job := <-ns.jobs:
				job()
			case <-ns.done:
				return
			}
		}
	}()
	if err := <-made; err != nil {
		return nil, fmt.Errorf("making a network namespace (this needs root): %w", err)
	}
	return ns, nil
}

func (ns *namespace) unshare(hostname string) (err error) {
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWUTS); err != nil {
		return err
	}
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return err
	}
	ns.file, err = os.Open(threadNamespace)
	return err
}

// onResident runs a short job on the resident thread.
func (ns *namespace) onResident(job func() error) error {
	result := make(chan error, 1)
	select {
	case ns.jobs <- func() { result <- job() }:
		return <-result
	case <-ns.done:
		return errClosed
	}
}

// enter runs f on the calling goroutine, with its thread moved into the namespace.
func (ns *namespace) enter(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := setns(ns.file); err != nil {
		return fmt.Errorf("entering a lab host: %w", err)
	}
	defer func() {
		if err := setns(home); err != nil {
			panic(fmt.Sprintf("a thread is stuck in a lab host: %v", err))
		}
	}()
	return f()
}

// setns holds on to the file meanwhile, so that a concurrent Close cannot free its number.
func setns(file *os.File) error {
	return control(file, func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNET) })
}

func (ns *namespace) close() {
	close(ns.done)
	ns.file.Close()
}
