package exports_test

import (
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestEtcdWithClientCertificates(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "etcd", "etcdctl", "openssl")
	h := labtest.NewHost(t, lab.NFT)
	const endpoint = "https://127.0.0.1:2379"
	ca, cert, key := h.Path("ca.crt"), h.Path("client.crt"), h.Path("client.key")
	// issue makes an authority, and has it sign the server's and the client's certificates, as kubeadm does.
	issue := func() {
		labtest.Shell(t, h, "cd '"+h.Path()+`' && new='openssl req -x509 -newkey rsa:2048 -nodes -days 2' &&
			$new -subj /CN=etcd-ca -keyout ca.key -out ca.crt && sign="$new -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE" &&
			$sign -subj /CN=master -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt &&
			$sign -subj /CN=kube-etcd-healthcheck-client -addext extendedKeyUsage=clientAuth -keyout client.key -out client.crt`)
	}
	etcd := &member{host: h}
	t.Cleanup(etcd.kill)
	start := func() {
		etcd.running = h.Command("etcd", "--data-dir", h.Path("etcd"), "--listen-client-urls", endpoint, "--advertise-client-urls", endpoint,
			"--client-cert-auth", "--trusted-ca-file", ca, "--cert-file", h.Path("server.crt"), "--key-file", h.Path("server.key"))
		labtest.Check(t, etcd.running.Start())
	}
	flags := []string{"--cacert=" + ca, "--cert", cert, "--key=" + key}
	put := func(pod string) {
		etcdctl(t, h, endpoint, append([]string{"put", "/stillproxy/web.toml", webAt(pod)}, flags...)...)
	}
	issue()
	start()
	put("172.20.0.1")

	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	for _, address := range []string{endpoint, "127.0.0.1:2379"} {
		labtest.Check(t, exporter(t, h, "STILLPROXY_EXPORT_OPTIONS=--endpoints="+address+" "+strings.Join(flags, " ")).Run())
	}
	settings := []string{"ETCDCTL_ENDPOINTS=" + endpoint, "ETCDCTL_CERT=" + cert, "ETCDCTL_KEY=" + key}
	stop := startPublisher(t, h, settings...)
	awaitText(t, h.Path("publisher.log"), "unknown authority")
	stop()

	startPublisher(t, h, append(settings, "ETCDCTL_CACERT="+ca)...)
	awaitText(t, publishedFile(h), "172.20.0.1")
	issue()
	etcd.kill()
	start()
	put("172.20.0.2")
	awaitText(t, publishedFile(h), "172.20.0.2")
}
