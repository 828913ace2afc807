// Package serve hands the published file to the nodes over HTTP.
//
// A request with If-None-Match and "Prefer: wait=SECONDS" (RFC 7240) is answered
// when the file changes, or with 304 when the time is up. Any other is answered at once.
package serve

import (
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	path    = "/services.toml"
	maxWait = time.Minute
)

var (
	preferWait  = regexp.MustCompile(`(?i)(?:^|,)\s*wait\s*=\s*"?(\d+)`)
	refusesGzip = regexp.MustCompile(`gzip\s*;\s*q=0[.0]*\s*(,|$)`)
)

// Options are the flags that go with --listen.
type Options struct {
	Listen                  string
	Cert, Key, ClientCACert string
	AllowHTTP               bool
}

// Server serves the text that it was last given.
type Server struct {
	http.ServeMux
	URL string // of the file

	http    http.Server
	current atomic.Pointer[version]
}

// version is one text of the file.
type version struct {
	text     []byte
	tag      string
	gzipped  func() []byte // compresses at the first call only
	replaced chan struct{}
}

// New returns a handler that does not listen.
func New() *Server {
	s := new(Server)
	s.current.Store(&version{replaced: make(chan struct{})})
	s.HandleFunc("GET "+path, s.answer)
	return s
}

// Start checks the options and listens. Until Set is called, the answer is 503.
func Start(o Options, log *slog.Logger) (*Server, error) {
	address, err := net.ResolveTCPAddr("tcp", o.Listen)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--listen takes an address and a port, such as :8008: %w", err)
	case (o.Cert == "") != (o.Key == ""):
		return nil, errors.New("--cert and --key go together: give both")
	case o.Cert == "" && o.ClientCACert != "":
		return nil, errors.New("--client-cacert needs TLS: give --cert and --key too")
	case o.Cert == "" && !o.AllowHTTP && !address.IP.IsLoopback():
		return nil, fmt.Errorf("--listen %s would serve plain HTTP, so anyone on the way could redirect all traffic: "+
			"give --cert and --key, or accept that with --allow-http", o.Listen)
	}
	var config *tls.Config
	if o.Cert != "" {
		if config, err = renewingConfig(o, log); err != nil {
			return nil, err
		}
	}
	listener, err := net.Listen("tcp", address.String())
	if err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	scheme := "http://"
	if config != nil {
		scheme, listener = "https://", tls.NewListener(listener, config)
	}
	s := New()
	s.URL = scheme + listener.Addr().String() + path
	s.http = http.Server{
		Handler:        s,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   2 * maxWait,
		IdleTimeout:    time.Minute,
		MaxHeaderBytes: 8 << 10,
		ConnState:      newLimiter().track,
		// Any host can cause failed handshakes, and a node logs its own.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	go func() {
		if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("the file is no longer served: restart stillproxy-publish.service", "error", err)
		}
	}()
	log.Info("serving " + s.URL)
	return s, nil
}

// Close stops listening, and closes all connections.
func (s *Server) Close() error { return s.http.Close() }

// Set serves a new text, and wakes the requests that wait. The caller must not change it afterwards.
func (s *Server) Set(text []byte) {
	next := &version{text: text, tag: tagOf(text).String(), replaced: make(chan struct{})}
	next.gzipped = sync.OnceValue(func() []byte {
		var packed bytes.Buffer
		// The level is valid, and a buffer takes every write.
		packer, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
		_, _ = packer.Write(text)
		_ = packer.Close()
		return packed.Bytes()
	})
	close(s.current.Swap(next).replaced)
}

// isNewTo reports whether the client lacks this version.
func (v *version) isNewTo(r *http.Request) bool {
	return !strings.Contains(r.Header.Get("If-None-Match"), strings.TrimPrefix(v.tag, "W/"))
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) {
	header, v := w.Header(), s.current.Load()
	if m := preferWait.FindStringSubmatch(strings.Join(r.Header.Values("Prefer"), ",")); m != nil {
		seconds, _ := strconv.ParseUint(m[1], 10, 16) // too large a number gives the largest
		wait := min(time.Duration(seconds)*time.Second, maxWait)
		header.Set("Preference-Applied", fmt.Sprint("wait=", wait.Seconds()))
		if !v.isNewTo(r) {
			select {
			case <-v.replaced:
			case <-time.After(wait):
			case <-r.Context().Done():
			}
			v = s.current.Load()
		}
	}
	if v.text == nil {
		http.Error(w, "nothing is published yet: see journalctl -u stillproxy-publish", http.StatusServiceUnavailable)
		return
	}
	header.Set("ETag", v.tag)
	header.Set("Cache-Control", "no-cache")
	header.Set("Vary", "Accept-Encoding")
	if !v.isNewTo(r) {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	body, accepted := v.text, strings.ToLower(r.Header.Get("Accept-Encoding"))
	if strings.Contains(accepted, "gzip") && !refusesGzip.MatchString(accepted) {
		body = v.gzipped()
		header.Set("Content-Encoding", "gzip")
	}
	header.Set("Content-Type", "application/toml")
	header.Set("Content-Length", strconv.Itoa(len(body)))
	_, _ = w.Write(body) // a client that has left asks again
}
