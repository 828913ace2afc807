package httpserver

import (
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"time"

	"stillproxy/internal/conditions"
)

// Anyone on the network can reach these ports, so a client gets little of anything.
const (
	readLimit      = 5 * time.Second
	writeLimit     = 30 * time.Second
	idleLimit      = 90 * time.Second
	maxHeaderBytes = 8 << 10
	maxConnections = 256
)

var portUnavailable = conditions.Define("port-unavailable", conditions.Note)

var errNoDescriptor = errors.New(`too many open files: raise LimitNOFILE in the unit, or "ulimit -Hn"`)

// listenerLimit is how many ports may be open. Probes may take half of the
// file descriptors, and an eighth stays free so that a sync never lacks one.
func listenerLimit() int {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only on a bad argument
	return int(files.Cur / 8 * 3)
}

// port is one address that is listened on, or should be.
type port struct {
	key         string // the setting or service key that asks for it
	address     string
	handler     http.Handler
	connections *connections
	about       conditions.Condition // its warning, but for the message
}

func (p port) name() string { return p.key + " " + p.address }

func (p port) open() (closePort func(), err error) {
	listener, err := net.Listen("tcp", p.address)
	if err != nil {
		return nil, err
	}
	server := &http.Server{
		Handler:        withoutBody(p.handler),
		ReadTimeout:    readLimit,
		WriteTimeout:   writeLimit,
		IdleTimeout:    idleLimit,
		MaxHeaderBytes: maxHeaderBytes,
		ConnState:      p.connections.track,
		ErrorLog:       log.New(io.Discard, "", 0), // strangers must not fill the journal
	}
	go func() { _ = server.Serve(listener) }() // returns when the port is closed
	return func() {
		server.Close()
		// The server does not know the listener until its goroutine has run.
		listener.Close()
	}, nil
}

func (p port) warning(err error) conditions.Condition {
	p.about.Message = p.key + " cannot be opened, and is tried again: " + err.Error()
	if errors.Is(err, syscall.EADDRINUSE) {
		p.about.Message = p.name() + " is in use by another program, such as kube-proxy; it is taken when it comes free"
	}
	return p.about
}

func withoutBody(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			w.Header().Set("Connection", "close")
			http.Error(w, "no request here takes a body", http.StatusRequestEntityTooLarge)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// connections bounds the open connections by ending the one that has been
// quiet for longest. Turning new ones away instead would let a few idle
// clients fail a load balancer's checks.
type connections struct {
	mu   sync.Mutex
	open []net.Conn // the longest quiet first
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open = slices.DeleteFunc(c.open, func(other net.Conn) bool { return other == conn })
	if state == http.StateClosed {
		return
	}
	if len(c.open) == maxConnections {
		c.open[0].Close()
		c.open = slices.Delete(c.open, 0, 1)
	}
	c.open = append(c.open, conn)
}
