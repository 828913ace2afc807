package outages

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// web is on node-b, local on node-a, spread on both, and db on the master's LAN address.
const served = `
[services.web]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.130", "172.20.10.131", "fd00:20:128::130"]

[services.local]
cluster_ip = "172.21.1.2"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67"]

[services.spread]
cluster_ip = "172.21.1.3"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67", "172.20.10.130"]

[services.db]
cluster_ip = "172.21.1.4"
ports = [{ port = 80, target_port = 8080, node_port = 30084 }]
endpoints = ["10.62.66.254"]
`

const (
	web, webPort, webPort6 = "172.21.1.1:80", "10.62.66.223:30080", "[fd00:62::223]:30080"
	local, spread          = "172.21.1.2:80", "172.21.1.3:80"
	db, dbPort             = "172.21.1.4:80", "10.62.66.223:30084"
)

// A row breaks node-a's cluster under one client's connections, and repairs it.
type row struct {
	name       string
	client, to string
	cause, fix step
	// problem is a pattern for one of the problems. With none, the state must stay ok throughout.
	problem string
	// unavailable is a pattern for the whole list, such as "web no_answer".
	unavailable string
}

type step func(s *scene)

type scene struct {
	*lab.Lab
	t *testing.T
}

// on runs a script on a host. OTHER is the iptables variant that stillproxy does not use.
func on(host, script string) step {
	return func(s *scene) {
		other := "iptables-legacy"
		if s.NodeA.Backend == lab.Legacy {
			other = "iptables-nft"
		}
		labtest.Shell(s.t, s.Host(host), strings.ReplaceAll(script, "OTHER", other))
	}
}

func here(script string) step { return on("node-a", script) }

// dial keeps making connections until the test ends.
func (s *scene) dial(client, to string) (answered func() int) {
	var streams []*lab.Traffic
	for range 3 {
		stream := s.Host(client).StartTraffic(lab.TCP(to).Within(3500*time.Millisecond), 200*time.Millisecond)
		streams = append(streams, stream)
	}
	return func() (n int) {
		for _, stream := range streams {
			n += stream.Tally().Answered
		}
		return n
	}
}

// verdict gives the problems, one on a line, and the unavailable services.
func (s *scene) verdict() (state, problems, unavailable string) {
	time.Sleep(400 * time.Millisecond) // Many scenes ask at once.
	var status struct {
		State       string
		Problems    []struct{ Code, Message string }
		Unavailable []struct{ Service, Reason string }
	}
	labtest.Check(s.t, json.Unmarshal([]byte(s.NodeA.Stillproxy("status", "--json").Stdout), &status))
	for _, p := range status.Problems {
		problems += p.Code + ": " + p.Message + "\n"
	}
	var list []string
	for _, u := range status.Unavailable {
		list = append(list, strings.TrimPrefix(u.Service, "default/")+" "+u.Reason)
	}
	slices.Sort(list)
	return status.State, problems, strings.Join(list, ", ")
}

// await waits for a verdict. A row that must stay ok fails at the first problem.
func (s *scene) await(r row, problem, unavailable string) {
	s.t.Helper()
	labtest.Eventually(s.t, func() error {
		state, problems, listed := s.verdict()
		if r.problem == "" && state != "ok" {
			s.t.Fatalf("the state is %s:\n%s", state, problems)
		}
		if (problem == "") != (state == "ok") || !regexp.MustCompile(problem).MatchString(problems) ||
			!regexp.MustCompile("^("+unavailable+")$").MatchString(listed) {
			return fmt.Errorf("want the problem %q and %q unavailable; got %s and %q:\n%s", problem, unavailable, state, listed, problems)
		}
		return nil
	})
}

func (r row) run(t *testing.T, backend lab.Backend) {
	labtest.NeedTools(t, "ip", "nft")
	s := &scene{labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true}), t}
	labtest.Check(t, s.NodeA.WriteSource("served.toml", served))
	labtest.Start(t, s.NodeA)
	answered := s.dial(r.client, r.to)
	awaitAnswer := func() {
		before := answered()
		labtest.Eventually(t, func() error {
			if answered() == before {
				return fmt.Errorf("%s gets no answer from %s", r.client, r.to)
			}
			return nil
		})
	}
	awaitAnswer()

	r.cause(s)
	began := time.Now()
	s.await(r, r.problem, r.unavailable)
	_, problems, _ := s.verdict()
	t.Logf("shown after %.1f s\n%s", time.Since(began).Seconds()-0.4, problems)
	// A false alarm would come within this time.
	for r.problem == "" && time.Since(began) < 8*time.Second {
		s.await(r, "", r.unavailable)
	}
	labtest.Stillproxy(t, s.NodeA, "reload") // A fix can be deployed during an outage.
	r.fix(s)
	awaitAnswer()
	s.await(r, "", "")
}

// runAll runs more rows at once than t.Parallel would, as they mostly wait. Those about
// rules run on each back end, and the others take turns.
func runAll(t *testing.T, others, aboutRules []row) {
	t.Parallel()
	var group errgroup.Group
	group.SetLimit(6)
	for i, r := range slices.Concat(others, aboutRules) {
		backends := lab.Backends
		if i < len(others) {
			backends = backends[i%len(backends):][:1]
		}
		for _, backend := range backends {
			group.Go(func() error {
				t.Run(r.name+"/"+string(backend), func(t *testing.T) { r.run(t, backend) })
				return nil
			})
		}
	}
	_ = group.Wait()
}
