package health

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"net/http"
	"net/http/httptest"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

// expiredCertificate has no name, and a serial number that begins with the given byte.
func expiredCertificate(t *testing.T, bits int, first byte) []tls.Certificate {
	key, err := rsa.GenerateKey(rand.Reader, bits)
	labtest.Check(t, err)
	serial := []byte("a serial number")
	template := &x509.Certificate{SerialNumber: new(big.Int).SetBytes(serial)}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	labtest.Check(t, err)
	signed[bytes.Index(signed, serial)] = first // Go makes no negative one
	return []tls.Certificate{{Certificate: [][]byte{signed}, PrivateKey: key, Leaf: template}}
}

func TestHTTPSProbeTakesOldServers(t *testing.T) {
	usual := expiredCertificate(t, 2048, 1)
	only := func(version, suite uint16) *tls.Config {
		return &tls.Config{Certificates: usual, MinVersion: version, MaxVersion: version, CipherSuites: []uint16{suite}}
	}
	sha1 := only(tls.VersionTLS12, tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256)
	sha1.Certificates = []tls.Certificate{usual[0]}
	sha1.Certificates[0].SupportedSignatureAlgorithms = []tls.SignatureScheme{tls.PKCS1WithSHA1}
	for name, config := range map[string]*tls.Config{
		"RSA key exchange":  only(tls.VersionTLS12, tls.TLS_RSA_WITH_AES_128_GCM_SHA256),
		"CBC with SHA-256":  only(tls.VersionTLS12, tls.TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256),
		"TLS 1.0 with 3DES": only(tls.VersionTLS10, tls.TLS_RSA_WITH_3DES_EDE_CBC_SHA),
		"SHA-1 signatures":  sha1,
		"negative serial":   {Certificates: expiredCertificate(t, 2048, 0x80)},
		"short key":         {Certificates: expiredCertificate(t, 768, 1)},
	} {
		t.Run(name, func(t *testing.T) {
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			server.TLS = config
			server.StartTLS()
			defer server.Close()
			expectProbe(t, planFor(services.ProbeHTTPS, server.Listener.Addr(), "/", ample), "good")
		})
	}
}
