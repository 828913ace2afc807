package fleet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestThreeNodesFollowTwoMastersAndLoseNothingWithOne(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		f, nodes, web := twoMasters(t, l), l.Nodes(), lab.TCP("172.21.1.1:80")
		f.write(putService("web", "172.21.1.1"), putSlice("web", "172.20.10.130"), "put /registry/secrets/default/db CANARY")
		// The web server has nothing to do with the proxy mode, so one mode tries nginx.
		f.withNginx = backend == lab.Legacy
		f.publish(f.masters[0])
		var traffic []*lab.Traffic
		var pullers []*process
		for _, node := range nodes {
			pullers = append(pullers, f.join(node))
			labtest.Await(t, node, web, "b1")
			traffic = append(traffic, node.StartTraffic(web, 20*time.Millisecond))
		}
		// The second master comes late, so that all nodes depend on the one that will die.
		f.publish(f.masters[1])
		for _, puller := range pullers {
			awaitText(t, puller.log, f.urls[1]+" works again")
		}
		deploy := func(pod *lab.Host, more ...string) int64 {
			t.Helper()
			// One key at a time, as an API server writes.
			for _, command := range more {
				f.write(command)
			}
			revision := f.write(putSlice("web", pod.IP.String()))
			labtest.Stillproxy(t, l.Outside, "nodes", "--at-least", fmt.Sprint(revision), "--wait", "60s", l.NodeA.IP.String(), l.NodeB.IP.String(), l.Master.IP.String())
			for _, node := range nodes {
				labtest.Expect(t, node, web, pod.Name)
			}
			return revision
		}
		revision := fmt.Sprintln(deploy(l.B2))
		metric := labtest.Shell(t, l.NodeB, "curl -s --noproxy '*' 127.0.0.1:10249/metrics | grep ^stillproxy_source_revision")
		if status := labtest.Stillproxy(t, l.NodeB, "status"); metric != "stillproxy_source_revision "+revision || !strings.Contains(status, "source revision  "+revision) {
			t.Errorf("%s%s", metric, status)
		}

		// Only a node gets the file.
		r := l.Outside.Stillproxy("pull", "--once", f.urls[0], "--to", l.Outside.Path("a.toml"), "--cacert", f.file("ca.crt"))
		if r.Code != 1 || !strings.Contains(r.Stderr, "no server has a valid file") {
			t.Errorf("without a certificate: status %d, %s", r.Code, r.Stderr)
		}

		// The machine dies, so that nothing tells the nodes.
		dead := f.masters[0]
		labtest.Shell(t, dead.Host, "ip link set eth0 down")
		dead.etcd.kill()
		dead.publisher.kill()
		dead.nginx.kill()
		deploy(l.A1, putService("other", "172.21.1.2"), putSlice("other", l.A2.IP.String()))

		// One bad service costs only its own change.
		deploy(l.B1, putService("other", "172.21.1.400"))
		labtest.Expect(t, l.NodeB, lab.TCP("172.21.1.2:80"), "a2")

		for _, puller := range pullers {
			if _, since, _ := strings.Cut(read(t, puller.log), "works again"); strings.Contains(since, f.urls[1]+":") {
				t.Errorf("the master that works was blamed:%s", since)
			}
		}

		// Exports stop, while nginx, if any, goes on answering.
		f.masters[1].publisher.kill()
		labtest.Check(t, l.NodeA.WriteSettings(lab.Ranges+strings.Replace(f.settings(l.NodeA), `"2m"`, `"3s"`, 1)))
		labtest.Eventually(t, func() error {
			if status, err := l.NodeA.Status(); status.State != "degraded" || !strings.Contains(fmt.Sprint(status.Problems), "stale_after") {
				return fmt.Errorf("%+v, %v", status, err)
			}
			return nil
		})
		if r := l.Outside.Stillproxy("nodes", l.NodeA.IP.String(), l.NodeB.IP.String()); !strings.Contains(r.Stdout, "stale_after differs: 2m0s on node-b; 3s on node-a") {
			t.Errorf("nodes says\n%s", r.Stdout)
		}
		for i, node := range nodes {
			labtest.Check(t, traffic[i].Stop().Err())
			if text := read(t, pulled(node)); strings.Contains(text, "CANARY") {
				t.Errorf("%s has\n%s", node.Name, text)
			}
		}
	})
}
