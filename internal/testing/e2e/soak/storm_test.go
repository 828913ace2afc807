package soak

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

const (
	files        = 8
	slotsPerFile = 12
)

// storm does one random thing at a time to a node's files and daemon.
type storm struct {
	t      *testing.T
	rand   *rand.Rand
	node   *lab.Host
	daemon *lab.Daemon
	// gentle leaves the daemon alive, so that a leak can add up.
	gentle bool
	done   map[string]int
}

var actions = []struct {
	name   string
	weight int
	deadly bool
	do     func(s *storm, file int)
}{
	{"edit", 30, false, func(s *storm, file int) { s.save(file, s.content(file)) }},
	{"write in place", 15, false, func(s *storm, file int) { s.write(file, s.content(file)) }},
	{"delete", 6, false, func(s *storm, file int) { _ = os.Remove(s.path(file)) }},
	{"typo", 6, false, func(s *storm, file int) { s.save(file, append(s.content(file), "\nclusterIP = oops\n"...)) }},
	{"cut short", 4, false, func(s *storm, file int) { text := s.content(file); s.write(file, text[:s.rand.IntN(len(text))]) }},
	{"zero bytes", 3, false, func(s *storm, file int) { s.write(file, nil) }},
	{"conflict", 4, false, func(s *storm, file int) { s.save(file, s.content((file+1)%files)) }},
	{"claim a steady address", 3, false, func(s *storm, file int) {
		s.save(file, []byte("[services.thief]\ncluster_ip = '172.21.1.1'\nports = [80, '80/udp']\n"))
	}},
	{"reload", 8, false, func(s *storm, _ int) { s.node.Stillproxy("reload") }},
	{"SIGHUP", 4, false, func(s *storm, _ int) { labtest.Check(s.t, s.daemon.Signal(syscall.SIGHUP)) }},
	{"delete the route", 2, false, func(s *storm, _ int) { _ = s.node.Run("ip", "route", "del", "172.21.0.0/16") }},
	{"stray chain", 2, false, func(s *storm, file int) {
		if s.node.Backend == lab.Native {
			_ = s.node.Run("nft", fmt.Sprint("add chain ip stillproxy stray-", file))
		} else {
			_ = s.node.Run("iptables", "-w", "-t", "nat", "-N", fmt.Sprint("STILL-STRAY-", file))
		}
	}},
	{"restart", 2, true, func(s *storm, _ int) { labtest.Check(s.t, s.daemon.Stop()); s.daemon = labtest.Start(s.t, s.node) }},
	{"kill -9", 3, true, func(s *storm, file int) {
		s.save(file, s.content(file))
		s.pause(40 * time.Millisecond)
		s.daemon.Kill()
		s.daemon = labtest.Start(s.t, s.node)
	}},
	{"kill -9 while starting", 1, true, func(s *storm, _ int) {
		s.daemon.Kill()
		starting, err := s.node.LaunchDaemon()
		labtest.Check(s.t, err)
		s.pause(150 * time.Millisecond)
		starting.Kill()
		s.daemon = labtest.Start(s.t, s.node)
	}},
}

func (s *storm) step() {
	for {
		action := actions[s.rand.IntN(len(actions))]
		if s.rand.IntN(actions[0].weight) < action.weight && (!action.deadly || !s.gentle) {
			action.do(s, s.rand.IntN(files))
			s.done[action.name]++
			s.pause(30 * time.Millisecond)
			return
		}
	}
}

// pause lets the next action land at a random moment of the daemon's work.
func (s *storm) pause(most time.Duration) { time.Sleep(time.Duration(s.rand.Int64N(int64(most)))) }

func (s *storm) content(file int) []byte {
	var list []*services.Service
	for i := range slotsPerFile {
		if i == 0 || s.rand.IntN(4) > 0 {
			list = append(list, churn.Service(s.rand, file*slotsPerFile+i))
		}
	}
	var text bytes.Buffer
	labtest.Check(s.t, tomlfile.Write(&text, list, services.Cluster{}))
	return text.Bytes()
}

// The files sort ahead of the steady one, which must keep its address all the same.
func (s *storm) path(file int) string {
	return filepath.Join(s.node.SourceDir(), fmt.Sprintf("churn-%d.toml", file))
}

func (s *storm) save(file int, text []byte) {
	labtest.Check(s.t, s.node.WriteSource(filepath.Base(s.path(file)), string(text)))
}

func (s *storm) write(file int, text []byte) {
	labtest.Check(s.t, os.WriteFile(s.path(file), text, 0o644))
}

// calm makes every file valid, and waits for the daemon. The content is the same
// each time, as the daemon's listeners and memory follow the services.
func (s *storm) calm() {
	same := &storm{t: s.t, rand: rand.New(rand.NewPCG(0, 0))}
	for file := range files {
		s.save(file, same.content(file))
	}
	labtest.Stillproxy(s.t, s.node, "reload", "--force")
}
