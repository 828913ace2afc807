package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"stillproxy/internal/testing/lab"
)

var service = lab.TCP("172.21.145.28:5000")

// A story is the scenes in the cluster. Each checks what it claims.
type story struct {
	*screen
	*lab.Lab
	example string

	file    string // the service's file, from a node's directory
	traffic *lab.Traffic
}

func (s *story) introduce() {
	fmt.Printf(`WITH A CLUSTER: flannel, in private network namespaces, on iptables-%s

   node-a  10.62.66.223   pods a1 172.20.10.66,  a2 172.20.10.67
   node-b  10.62.66.224   pods b1 172.20.10.130, b2 172.20.10.131
   master  10.62.66.254   no bridge, no pods

The service address 172.21.145.28:5000 should lead to port 9000 of pod b1.
`, s.NodeA.Backend)
}

func (s *story) timeOut() {
	const rule = "OUTPUT -d 172.21.145.28 -p tcp --dport 5000 -j DNAT --to 172.20.10.130:9000"
	s.title("With a plain DNAT rule, it works only on the pod's own node")
	s.onEveryNode("iptables -t nat -A " + rule)
	s.say("")
	s.connect(s.NodeB, service, "b1")
	s.connect(s.NodeA, lab.TCP("172.20.10.130:9000"), "b1")
	s.connect(s.NodeA, service, "")
	s.shell(s.NodeA, "ip route get 172.21.145.28 | head -1")
	s.say("The kernel picks the LAN source address before DNAT. The packet enters the overlay\n" +
		"with it, and node-b's reverse-path filter drops it.")
	s.onEveryNode("iptables -t nat -D " + rule)
}

func (s *story) start() {
	s.title("With stillproxy on every node, it works from everywhere")
	for _, node := range s.Nodes() {
		s.do(func() error { return node.CopyConfig(s.example) })
		s.do(func() error { return s.WriteFlannelEnv(node) })
		s.do(func() error { _, err := node.StartDaemon(); return err })
	}
	s.do(s.findFile)
	s.shell(s.NodeA, "grep -v '^#' "+s.file+" | grep .")
	s.say("every node# stillproxy run &")
	s.connectEverywhere("b1")
	s.say("For Kubernetes, the file is an export that follows the cluster's etcd.")
}

func (s *story) edit() {
	s.title("An edit moves the traffic, and no connection fails")
	s.traffic = s.A1.StartTraffic(service, 5*time.Millisecond)
	s.say("From here on, pod a1 connects to the service over and over.")
	s.awaitAnswers(20)
	before := s.log()
	s.onEveryNode("sed -i s/172.20.10.130/172.20.10.67/ " + s.file)
	for _, node := range s.Nodes() {
		s.await(func() error {
			if answer := node.Ask(service); answer.Backend != "a2" {
				return fmt.Errorf("%s still gets %s", node.Name, answer)
			}
			return nil
		})
	}
	s.showLogSince(before, "nc-service")
	s.connectEverywhere("a2")
}

func (s *story) typo() {
	s.title("A typo is reported, and the traffic goes on")
	before := s.log()
	s.shell(s.NodeA, "sed -i s/^endpoints/endponts/ "+s.file)
	s.showLogSince(before, "endponts")
	s.do(func() error { _, err := s.NodeA.Daemons()[0].WaitState("degraded"); return err })
	s.connectEverywhere("a2")
	s.awaitAnswers(100)
	s.do(func() error {
		tally := s.traffic.Stop()
		s.say("Through the edit and the typo, a1 made %d connections: %d to b1, %d to a2, %d failed.",
			tally.Answered+len(tally.Failures), tally.Backends["b1"], tally.Backends["a2"], len(tally.Failures))
		return tally.Err()
	})
}

func (s *story) leave() {
	s.title("The kernel forwards without the daemon, until cleanup")
	s.say("every node# kill %%1")
	for _, node := range s.Nodes() {
		s.do(node.Daemons()[0].Stop)
	}
	s.connectEverywhere("a2")
	s.stillproxy(s.NodeB, "cleanup", 0)
	s.do(func() error {
		rules, err := s.NodeB.Output("iptables-save")
		if strings.Contains(rules, "STILL-") {
			return fmt.Errorf("rules are left:\n%s", rules)
		}
		return err
	})
}

func (s *story) findFile() error {
	paths, err := filepath.Glob(filepath.Join(s.NodeA.SourceDir(), "*.toml"))
	for _, path := range paths {
		if text, err := os.ReadFile(path); err == nil && strings.Contains(string(text), service.To.Addr().String()) {
			s.file = filepath.Join("services.d", filepath.Base(path))
			return nil
		}
	}
	return errors.Join(err, fmt.Errorf("no file of %s defines %s", s.example, service))
}

func (s *story) onEveryNode(script string) {
	s.say("every node# %s", script)
	for _, node := range s.Nodes() {
		cmd := node.Command("sh", "-ec", script)
		cmd.Dir = node.Path()
		s.do(func() error { return cmd.Result().Err })
	}
}

func (s *story) connectEverywhere(backend string) {
	var names []string
	for _, client := range append(s.Nodes(), s.A1, s.B1) {
		names = append(names, client.Name)
		s.do(func() error {
			if answer := client.Ask(service); answer.Backend != backend {
				return fmt.Errorf("%s to %s: %s is not what should happen", client.Name, service, answer)
			}
			return nil
		})
	}
	s.say("%s -> %s  all answered by %s", strings.Join(names, ", "), service.To, backend)
}

func (s *story) awaitAnswers(more int) {
	want := s.traffic.Tally().Answered + more
	s.await(func() error {
		if tally := s.traffic.Tally(); tally.Answered < want && len(tally.Failures) == 0 {
			return errors.New("the traffic has stalled")
		}
		return nil
	})
}

// log returns what node-a's daemon has printed.
func (s *story) log() string { return s.NodeA.Daemons()[0].Log() }

// showLogSince prints the daemon's new lines, once they mention a word.
func (s *story) showLogSince(before, word string) {
	s.await(func() error {
		if !strings.Contains(strings.TrimPrefix(s.log(), before), word) {
			return fmt.Errorf("the daemon has not logged %q", word)
		}
		return nil
	})
	s.output(s.NodeA, strings.TrimPrefix(s.log(), before))
}
