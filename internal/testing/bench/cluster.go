package main

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/testing/lab"
)

type object = map[string]any

const slicesPath = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"

// cluster is a real etcd and kube-apiserver on the network's LAN.
type cluster struct {
	host     *lab.Host
	programs string
	nft      string // the directory of the nft that kube-proxy gets
	client   *http.Client
	token    string
	snapshot string
}

func missingKube(dir string) error {
	for _, name := range []string{filepath.Join(dir, "kube-proxy"), filepath.Join(dir, "kube-apiserver"), "etcd", "etcdctl"} {
		if _, err := exec.LookPath(name); err != nil {
			return fmt.Errorf("%s is missing", name)
		}
	}
	return nil
}

func apiURL() string { return fmt.Sprintf("https://%s:6443", onLAN(1).Addr()) }

// startCluster makes the services through the API the first time, and later
// starts from the snapshot of that.
func startCluster(o options, s *network, w workload) (*cluster, error) {
	c := &cluster{host: s.old, programs: o.kube, nft: o.nft, token: rand.Text(), snapshot: filepath.Join(o.cache, fmt.Sprintf("cluster-%d.db", w.services))}
	// The server is our own child inside our own namespace, with a certificate that it makes up.
	c.client = &http.Client{Timeout: patience, Transport: &http.Transport{
		DialContext: s.old.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, MaxIdleConnsPerHost: 16,
	}}
	_, unsaved := os.Stat(c.snapshot)
	if unsaved == nil {
		if err := c.host.Run("etcdctl", "snapshot", "restore", c.snapshot, "--data-dir", c.host.Path("etcd")); err != nil {
			return nil, err
		}
	}
	if err := c.startServers(); err != nil || unsaved == nil {
		return c, err
	}
	log.Printf("Creating %d services through the API server", w.services)
	if err := inParallel(w.services, func(i int) error { return c.create(w, i) }); err != nil {
		return nil, err
	}
	return c, c.save(c.snapshot)
}

func (c *cluster) save(path string) error { return c.host.Run("etcdctl", "snapshot", "save", path) }

func (c *cluster) startServers() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	kubeconfig, _ := json.Marshal(object{
		"apiVersion": "v1", "kind": "Config", "current-context": "bench",
		"clusters": []object{{"name": "bench", "cluster": object{"server": apiURL(), "insecure-skip-tls-verify": true}}},
		"users":    []object{{"name": "bench", "user": object{"token": c.token}}},
		"contexts": []object{{"name": "bench", "context": object{"cluster": "bench", "user": "bench"}}},
	})
	path := c.host.Path
	err = errors.Join(
		os.WriteFile(path("key.pem"), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600),
		os.WriteFile(path("tokens.csv"), []byte(c.token+",bench,1,system:masters\n"), 0o600),
		os.WriteFile(path("kubeconfig"), kubeconfig, 0o600),
		c.host.Command("etcd", "--data-dir", path("etcd"), "--unsafe-no-fsync").Start(),
		c.host.Command(filepath.Join(c.programs, "kube-apiserver"),
			"--etcd-servers=http://127.0.0.1:2379", "--advertise-address="+onLAN(1).Addr().String(), "--cert-dir="+path("certs"),
			"--service-cluster-ip-range="+lab.ServiceRange.String(), "--token-auth-file="+path("tokens.csv"),
			"--service-account-issuer=https://bench.invalid", "--service-account-key-file="+path("key.pem"),
			"--service-account-signing-key-file="+path("key.pem")).Start(),
	)
	if err != nil {
		return err
	}
	return lab.Await(func() error {
		return errors.Join(c.call(http.MethodGet, "/readyz", nil), c.call(http.MethodGet, "/api/v1/namespaces/default/services/kubernetes", nil))
	})
}

func (c *cluster) call(method, path string, body object) error {
	text, _ := json.Marshal(body)
	request, err := http.NewRequest(method, apiURL()+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Authorization": {"Bearer " + c.token}, "Content-Type": {"application/json"}}
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if text, err = io.ReadAll(response.Body); err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s: %.300s", method, path, response.Status, text)
	}
	return err
}

func inParallel(n int, do func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func (c *cluster) create(w workload, i int) error {
	return errors.Join(
		c.call(http.MethodPost, "/api/v1/namespaces/default/services", object{
			"metadata": object{"name": serviceName(i)},
			"spec":     object{"clusterIP": clusterIP(i), "ports": []object{{"port": 80, "targetPort": targetPort}}},
		}),
		c.call(http.MethodPost, slicesPath, slice(w, i, false)))
}

func slice(w workload, i int, moved bool) object {
	var endpoints []object
	for _, address := range w.endpointsOf(i, moved) {
		endpoints = append(endpoints, object{"addresses": []any{address}, "conditions": object{"ready": true}})
	}
	return object{
		"metadata":    object{"name": serviceName(i), "labels": object{"kubernetes.io/service-name": serviceName(i)}},
		"addressType": "IPv4", "endpoints": endpoints, "ports": []object{{"name": "", "port": targetPort}},
	}
}

func (c *cluster) move(w workload, services []int) error {
	return inParallel(len(services), func(n int) error {
		return c.call(http.MethodPut, slicesPath+"/"+serviceName(services[n]), slice(w, services[n], true))
	})
}

func (c *cluster) addNode(n *node) error {
	return c.call(http.MethodPost, "/api/v1/nodes", object{
		"metadata": object{"name": n.Name},
		"status":   object{"addresses": []object{{"type": "InternalIP", "address": n.address}}},
	})
}

// proxyCommand leaves every default, but for two that would reach outside the namespace.
func (c *cluster) proxyCommand(n *node, col column) *lab.Cmd {
	mode := "iptables"
	if col == kubeProxyNFT {
		mode = "nftables"
		n.Setenv("PATH", c.nft+":"+os.Getenv("PATH"))
	}
	return n.Command(filepath.Join(c.programs, "kube-proxy"), "--kubeconfig="+c.host.Path("kubeconfig"), "--proxy-mode="+mode,
		"--hostname-override="+n.Name, "--cluster-cidr="+podRange.String(), "--conntrack-max-per-core=0", "--oom-score-adj=0")
}
