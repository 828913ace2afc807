package pull

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"stillproxy/internal/fleet/serve"
	"stillproxy/internal/version"
	"stillproxy/services/published"
	"stillproxy/services/tomlfile"
)

// settle is how long after a file's time its ETag is not believed. nginx makes it
// from the size and the second, which the next export may share; and a file is
// renamed into place a moment after its time.
const settle = 2 * time.Second

// server is one URL, and what it last answered.
type server struct {
	url  string
	name string // for messages: no password, and no query, which may hold a token

	last       *edition
	condition  http.Header // asks whether the file is still last
	downloaded time.Time
	renewed    time.Time // of the file that it has now, on this node's clock
	tag        string    // of that file; empty unless the server waits for changes
	wait       time.Duration
}

func newServer(position int, text string, allowHTTP bool) (*server, error) {
	u, err := url.Parse(text)
	// An @ elsewhere is a password with a / ? or # in it, parsed as something else.
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" || strings.Contains(u.EscapedPath()+u.RawQuery+u.Fragment, "@") {
		return nil, fmt.Errorf("URL %d is not valid: write one such as https://master-1:8008/services.toml, with special characters in a password percent-encoded", position)
	}
	name := u.Scheme + "://" + u.Host + u.EscapedPath()
	address, _ := netip.ParseAddr(u.Hostname())
	if u.Scheme == "http" && !allowHTTP && !address.IsLoopback() && !strings.EqualFold(u.Hostname(), "localhost") {
		return nil, fmt.Errorf("%s is plain HTTP, so anyone on the way could redirect all traffic: use https, or accept that with --allow-http", name)
	}
	return &server{url: text, name: name}, nil
}

func newClient(o Options) (*http.Client, error) {
	config := &tls.Config{VerifyConnection: serve.RefuseShortKeys}
	if o.CACert != "" {
		var err error
		if config.RootCAs, err = serve.ReadAuthorities(o.CACert); err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
	}
	if o.Cert != "" {
		// Each connection reads the pair again, so a renewed one needs no restart.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(o.Cert, o.Key)
			return &pair, err
		}
		if _, err := config.GetClientCertificate(nil); err != nil {
			return nil, fmt.Errorf("--cert and --key: %w", err)
		}
	}
	return &http.Client{
		Timeout: o.Timeout,
		// The transport asks for gzip by itself. It lets a dial outlive its request.
		Transport: &http.Transport{
			TLSClientConfig: config, TLSHandshakeTimeout: o.Timeout, MaxResponseHeaderBytes: 64 << 10,
			DialContext: (&net.Dialer{Timeout: o.Timeout}).DialContext,
		},
		// A redirect could lead to plain HTTP.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}

// request asks the server, which may wait for as long as the condition holds.
func (s *server) request(ctx context.Context, client *http.Client, method string, condition http.Header) (*http.Response, error) {
	s.tag = ""
	request, err := http.NewRequestWithContext(ctx, method, s.url, nil)
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, condition)
	request.Header.Set("User-Agent", "stillproxy/"+version.Version)
	if s.wait >= time.Second {
		request.Header.Set("Prefer", fmt.Sprint("wait=", int(s.wait.Seconds())))
	}
	return client.Do(request)
}

// fetch returns the file that the server has now. The same file gives the same pointer.
func (s *server) fetch(ctx context.Context, client *http.Client) (*edition, error) {
	// On an ordinary web server, a copy that keeps the files' times can repeat an ETag at any age.
	if s.tag == "" && time.Since(s.downloaded) >= renewedWithin {
		s.condition = nil
	}
	response, err := s.request(ctx, client, http.MethodGet, s.condition)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	received := time.Now()
	switch status := response.StatusCode; {
	case status == http.StatusNotModified && s.condition != nil:
		s.tag = tagIn(response)
		return s.last, nil
	case status != http.StatusOK:
		return nil, fmt.Errorf("the server answers %d %s: check the URL and the server's error log", status, http.StatusText(status))
	}
	text, err := readBody(response)
	if err != nil {
		return nil, err
	}
	var file published.File
	same := s.last != nil && bytes.Equal(text, s.last.Text)
	if same {
		file = s.last.File
	} else if file, err = published.Open(text); err != nil {
		return nil, err
	}
	s.condition = conditionFor(response.Header, serverTime(response.Header, received))
	s.tag, s.downloaded = tagIn(response), received
	checked := file.Checked
	if checked.IsZero() {
		checked, _ = http.ParseTime(response.Header.Get("Last-Modified"))
	}
	if !same || !checked.Equal(s.last.checked) {
		next := &edition{File: file, from: s.name, checked: checked, tag: s.tag, received: received}
		next.renewed = onThisClock(checked, response.Header, received)
		next.seenChanging = s.last != nil && !same
		s.last = next
	}
	s.renewed = s.last.renewed
	return s.last, nil
}

// onThisClock converts a server's time by way of its age there, so this node's clock may be wrong.
func onThisClock(t time.Time, h http.Header, received time.Time) time.Time {
	clock := serverTime(h, received)
	return received.Add(-max(0, clock.Sub(cmp.Or(t, clock))))
}

func readBody(response *http.Response) ([]byte, error) {
	tooLarge := fmt.Errorf("the file is past the limit of %d MiB: check the URL", tomlfile.MaxSize>>20)
	if response.ContentLength > tomlfile.MaxSize {
		return nil, tooLarge
	}
	text, err := io.ReadAll(io.LimitReader(response.Body, tomlfile.MaxSize+1))
	if len(text) > tomlfile.MaxSize {
		return nil, tooLarge
	}
	return text, err
}

// serverTime returns the time on the server's clock, also through a cache.
func serverTime(h http.Header, otherwise time.Time) time.Time {
	date, err := http.ParseTime(h.Get("Date"))
	if err != nil {
		return otherwise
	}
	cached, _ := strconv.ParseUint(h.Get("Age"), 10, 31)
	return date.Add(time.Duration(cached) * time.Second)
}

func conditionFor(h http.Header, clock time.Time) http.Header {
	modified, err := http.ParseTime(h.Get("Last-Modified"))
	switch {
	case err == nil && clock.Sub(modified) < settle:
	case h.Get("ETag") != "":
		return http.Header{"If-None-Match": {h.Get("ETag")}}
	case err == nil:
		return http.Header{"If-Modified-Since": {h.Get("Last-Modified")}}
	}
	return nil
}

// explain words a failed fetch without the URL, and the same each time.
func explain(err error, timeout time.Duration) string {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return fmt.Sprintf("no complete answer within %v: check the server and the firewall, or raise --timeout", timeout)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "the server's certificate has expired or is not yet valid: renew it, or correct this node's clock"
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "the server's certificate is signed by an unknown authority: give that authority's certificate with --cacert"
	}
	if nameErr, ok := errors.AsType[*net.DNSError](err); ok {
		return nameErr.Name + " does not resolve: give the server's address"
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return fmt.Sprintf("the server refuses this node (%v): check --cert and --key, and the authority that the server trusts", op.Err)
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Sprintf("%v: check that the web server runs, and its error log", op.Err)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return "the answer is cut off: check the server's error log"
	}
	return err.Error()
}
