package serve

import (
	"bytes"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
)

// renewingConfig reads the certificates again for each connection, so that renewed
// ones need no restart. While they are unusable, as half-way through a renewal, the last good ones serve.
func renewingConfig(o Options, log *slog.Logger) (*tls.Config, error) {
	first, err := readConfig(o)
	var (
		lastGood atomic.Pointer[tls.Config]
		failing  atomic.Bool
	)
	lastGood.Store(first)
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		config, err := readConfig(o)
		if err == nil {
			lastGood.Store(config)
			failing.Store(false)
		} else if !failing.Swap(true) {
			log.Warn("the certificates cannot be read, so the earlier ones are used", "error", err)
		}
		return lastGood.Load(), nil
	}}, err
}

func readConfig(o Options) (*tls.Config, error) {
	pair, err := tls.LoadX509KeyPair(o.Cert, o.Key)
	if err != nil {
		return nil, fmt.Errorf("--cert and --key: %w", err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair}, VerifyConnection: RefuseShortKeys}
	if o.ClientCACert != "" {
		config.ClientAuth = tls.RequireAndVerifyClientCert
		if config.ClientCAs, err = ReadAuthorities(o.ClientCACert); err != nil {
			return nil, fmt.Errorf("--client-cacert: %w", err)
		}
	}
	return config, nil
}

// ReadAuthorities reads a file of certificates.
func ReadAuthorities(path string) (*x509.CertPool, error) {
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(bytes.TrimPrefix(pem, []byte("\uFEFF"))) {
		return nil, fmt.Errorf("%s holds no certificate in PEM format", path)
	}
	return pool, nil
}

// RefuseShortKeys restores the limit that go.mod lifts for health checks.
func RefuseShortKeys(state tls.ConnectionState) error {
	if len(state.VerifiedChains) == 0 {
		return nil
	}
	for _, certificate := range state.VerifiedChains[0] {
		if key, ok := certificate.PublicKey.(*rsa.PublicKey); ok && key.N.BitLen() < 1024 {
			return fmt.Errorf("a certificate has an RSA key of only %d bits: issue one with 2048", key.N.BitLen())
		}
	}
	return nil
}
