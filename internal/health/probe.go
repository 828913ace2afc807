package health

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/miekg/dns"

	"stillproxy/services"
)

// maxResponse bounds what is read of an answer: for HTTP, headers and body together.
const maxResponse = 64 << 10

var (
	errSilent   = errors.New("no answer")
	errStatus   = errors.New("HTTP status")
	errReply    = errors.New("wrong reply")
	errShortage = errors.New("not probed, as this host ran short")
)

// shortages say nothing about the endpoint.
var shortages = []syscall.Errno{
	syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.ENOSPC,
	syscall.EADDRINUSE, syscall.EADDRNOTAVAIL, syscall.EAGAIN,
}

// probe asks an endpoint once. Its error is one short line, fit for a terminal.
func probe(ctx context.Context, p plan, port *sourcePort) error {
	err := exchange(ctx, p, port)
	var errno syscall.Errno
	var netErr net.Error
	switch {
	case err == nil, errors.Is(err, errStatus), errors.Is(err, errReply):
		return err
	case errors.As(err, &errno) && slices.Contains(shortages, errno):
		*port = sourcePort{}
		return fmt.Errorf("%w: %w", errShortage, errno)
	case errors.As(err, &netErr) && netErr.Timeout():
		return fmt.Errorf("%w within %s", errSilent, p.timeout)
	case errno != 0:
		return errno
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("closed without an answer")
	}
	// The text may quote what the endpoint sent.
	text := strconv.QuoteToASCII(fmt.Sprintf("%.120s", err))
	return errors.New(text[1 : len(text)-1])
}

func exchange(ctx context.Context, p plan, port *sourcePort) error {
	network := "tcp"
	if p.kind == services.ProbeDNS || p.kind == services.ProbeUDP {
		network = "udp"
	}
	deadline := time.Now().Add(p.timeout)
	conn, err := dial(ctx, network, p.address, deadline, port)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	switch p.kind {
	case services.ProbeTCP, services.ProbeUDP:
		return converse(conn, p)
	case services.ProbeDNS:
		return askDNS(conn)
	case services.ProbeHTTPS:
		config := tlsConfig.Clone()
		config.ServerName = (&url.URL{Host: p.host}).Hostname()
		return askHTTP(tls.Client(conn, config), p.subject)
	default:
		return askHTTP(conn, p.subject)
	}
}

// converse sends a check's text, and reads until the expected text has come. UDP
// always needs a datagram each way, as nothing else shows that a server is there.
func converse(conn net.Conn, p plan) (err error) {
	udp := p.kind == services.ProbeUDP
	if udp || p.send != "" {
		_, err = conn.Write([]byte(p.send))
	}
	if !udp && p.want == "" {
		return err
	}
	reply := make([]byte, 0, maxResponse)
	for err == nil && len(reply) < maxResponse {
		var n int
		n, err = conn.Read(reply[len(reply):maxResponse])
		// Only the end is searched, as a reply may come byte by byte.
		fresh := max(0, len(reply)-len(p.want))
		reply = reply[:len(reply)+n]
		if err == nil && bytes.Contains(reply[fresh:], []byte(p.want)) {
			return nil
		}
	}
	switch {
	case len(reply) == 0:
		return err
	case p.send != "":
		// Servers quote a request that they do not understand, password and all.
		return fmt.Errorf("%w of %d bytes, expected %+.60q", errReply, len(reply), p.want)
	}
	return fmt.Errorf("%w %+.60q, expected %+.60q", errReply, reply, p.want)
}

// An HTTPS probe sends no secret and asks by address, which certificates seldom
// name. So any server will do, and the cheapest key exchange. The godebug
// lines of go.mod let through the old certificates that no field here can.
var tlsConfig = &tls.Config{
	InsecureSkipVerify: true,
	MinVersion:         tls.VersionTLS10,
	CurvePreferences:   []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384, tls.CurveP521},
	CipherSuites:       allCipherSuites(),
	// Some servers ask for an optional client certificate only once they know the path.
	Renegotiation: tls.RenegotiateOnceAsClient,
}

// allCipherSuites includes RSA key exchange, which Go leaves out by default.
func allCipherSuites() (ids []uint16) {
	for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
		ids = append(ids, suite.ID)
	}
	return ids
}

// askHTTP takes a status from 200 to 399 as good, as the kubelet does, unless the check lists others.
func askHTTP(conn net.Conn, s subject) error {
	request, err := http.NewRequest(http.MethodGet, "http://"+s.address.String()+s.path, nil)
	if err != nil {
		return err
	}
	const format = "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: stillproxy-probe\r\nAccept: */*\r\nConnection: close\r\n\r\n"
	if _, err := fmt.Fprintf(conn, format, request.URL.RequestURI(), cmp.Or(s.host, request.Host)); err != nil {
		return err
	}
	limited := &io.LimitedReader{R: conn, N: maxResponse}
	reader := bufio.NewReaderSize(limited, 1024)
	for {
		response, err := http.ReadResponse(reader, request)
		switch {
		case err != nil && limited.N == 0:
			return fmt.Errorf("the headers are longer than %d KiB", maxResponse>>10)
		case err != nil:
			return err
		case response.StatusCode < http.StatusOK:
			continue
		}
		// A server that is cut off in mid-answer logs an error.
		_, _ = io.Copy(io.Discard, response.Body)
		switch code := response.StatusCode; {
		case s.expect == "" && code >= http.StatusBadRequest:
			return fmt.Errorf("%w %d", errStatus, code)
		case s.expect != "" && !strings.Contains(s.expect, strconv.Itoa(code)):
			return fmt.Errorf("%w %d, expected %s", errStatus, code, s.expect)
		}
		return nil
	}
}

// askDNS asks what servers answer by themselves, so that their upstream plays
// no part. dnsmasq does so for version.bind. CoreDNS forwards that, but first
// turns away an EDNS version that does not exist, as RFC 6891 demands.
func askDNS(conn net.Conn) error {
	query := dns.Msg{
		MsgHdr:   dns.MsgHdr{Id: dns.Id()},
		Question: []dns.Question{{Name: "version.bind.", Qtype: dns.TypeTXT, Qclass: dns.ClassCHAOS}},
	}
	query.SetEdns0(dns.MinMsgSize, false).IsEdns0().SetVersion(1)
	server := dns.Conn{Conn: conn}
	if err := server.WriteMsg(&query); err != nil {
		return err
	}
	for {
		reply, err := server.ReadMsg()
		switch {
		case err != nil:
			return err
		case reply.Id != query.Id:
			continue // late, for an earlier probe from this port
		case !reply.Response:
			return errors.New("the answer is not a DNS reply")
		case reply.Rcode == dns.RcodeServerFailure:
			return errors.New("DNS status SERVFAIL")
		}
		return nil
	}
}
