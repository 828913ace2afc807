package pull

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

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
	config := &tls.Config{VerifyConnection: refuseShortKeys}
	if o.CACert != "" {
		pem, err := os.ReadFile(o.CACert)
		if err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(bytes.TrimPrefix(pem, []byte("\uFEFF"))) {
			return nil, fmt.Errorf("--cacert: %s holds no certificate in PEM format", o.CACert)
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

// refuseShortKeys restores the limit that go.mod lifts for health checks.
func refuseShortKeys(state tls.ConnectionState) error {
	for _, certificate := range state.VerifiedChains[0] {
		if key, ok := certificate.PublicKey.(*rsa.PublicKey); ok && key.N.BitLen() < 1024 {
			return fmt.Errorf("a certificate has an RSA key of only %d bits: issue one with 2048", key.N.BitLen())
		}
	}
	return nil
}

// fetch returns the file that the server has now. The same file gives the same pointer.
func (s *server) fetch(ctx context.Context, client *http.Client) (*edition, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.url, nil)
	if err != nil {
		return nil, err
	}
	// A copy that keeps the files' times can repeat an ETag at any age.
	if s.condition != nil && time.Since(s.downloaded) < renewedWithin {
		request.Header = s.condition.Clone()
	}
	request.Header.Set("User-Agent", "stillproxy/"+version.Version)
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	received := time.Now()
	switch status := response.StatusCode; {
	case status == http.StatusNotModified && s.condition != nil:
		return s.last, nil
	case status != http.StatusOK:
		return nil, fmt.Errorf("the server answers %d %s: check the URL and the server's error log", status, http.StatusText(status))
	}
	text, err := readBody(response)
	if err != nil {
		return nil, err
	}
	clock := serverTime(response.Header, received)
	var file published.File
	same := s.last != nil && bytes.Equal(text, s.last.Text)
	if same {
		file = s.last.File
	} else if file, err = published.Open(text); err != nil {
		return nil, err
	}
	s.condition, s.downloaded = conditionFor(response.Header, clock), received
	checked := file.Checked
	if checked.IsZero() {
		checked, _ = http.ParseTime(response.Header.Get("Last-Modified"))
	}
	if !same || !checked.Equal(s.last.checked) {
		// The age is taken on the server's clock, so this node's may be wrong.
		age := max(0, clock.Sub(cmp.Or(checked, clock)))
		s.last = &edition{File: file, from: s.name, checked: checked, renewed: received.Add(-age)}
	}
	return s.last, nil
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
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Sprintf("%v: check that the web server runs, and its error log", op.Err)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return "the answer is cut off: check the server's error log"
	}
	return err.Error()
}
