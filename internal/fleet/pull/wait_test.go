package pull

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/fleet/serve"
	"stillproxy/internal/testing/lab/labtest"
)

// builtIn is a master with the built-in server.
type builtIn struct {
	master
	server *serve.Server
}

// counting notes the downloads.
type counting struct {
	http.ResponseWriter
	m *master
}

func (c counting) Write(p []byte) (int, error) {
	c.m.change(func() { c.m.bodies++ })
	return c.ResponseWriter.Write(p)
}

func newBuiltIn(revision int) *builtIn {
	b := &builtIn{server: serve.New()}
	b.set(revision, revision)
	b.work()
	return b
}

func (b *builtIn) work() {
	b.fail(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			w = counting{w, &b.master}
		}
		r.URL.Path = "/services.toml"
		b.server.ServeHTTP(w, r)
	})
}

// changed returns a file whose content differs with the number of its last change.
func changed(revision, change int) string {
	return strings.Replace(text(revision, time.Now()), "[80]", fmt.Sprintf("[%d]", change), 1)
}

func (b *builtIn) set(revision, change int) { b.server.Set([]byte(changed(revision, change))) }

// twoBuiltIn starts a node whose primary is the first.
func twoBuiltIn(t *testing.T) (primary, other *builtIn, n *node) {
	primary, other = newBuiltIn(1), newBuiltIn(1)
	other.fail(http.NotFound)
	n = startNode(t, scratch(t), &other.master, &primary.master)
	n.expect(time.Millisecond, 1)
	other.work()
	n.expect(3*time.Second, 1)
	return primary, other, n
}

func TestAChangeComesAtOnceAndFromOneMaster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b, n := twoBuiltIn(t)
		for revision := 2; revision < 200; revision += 2 {
			a.set(revision, revision)
			n.expect(0, revision)
			// The other gathers its changes a little later.
			b.set(revision+1, revision)
			n.expect(300*time.Millisecond, revision)
		}
		// Each renews at its own time, while other keys raise the revision.
		before, _ := a.counts()
		for revision := 200; revision < 240; revision += 2 {
			a.set(revision, 198)
			n.expect(5*time.Second, revision)
			b.set(revision+1, 198)
			n.expect(5*time.Second, revision)
		}
		requests, fromA := a.counts()
		if _, fromB := b.counts(); fromA != 120 || fromB != 1 || requests-before > 60 {
			t.Errorf("%d and %d downloads, and %d requests in 200 quiet seconds", fromA, fromB, requests-before)
		}
		n.expectWarnings("404")
	})
}

func TestANodeLeavesAPrimaryThatFails(t *testing.T) {
	for name, breakIt := range map[string]func(*builtIn){
		"its export is stuck": func(*builtIn) {},
		"it is silent":        func(b *builtIn) { b.fail(stall) },
		"it gives errors":     func(b *builtIn) { b.fail(http.NotFound) },
		"its file is invalid": func(b *builtIn) { b.server.Set([]byte(text(99, time.Now()) + "[")) },
	} {
		for _, changes := range []bool{true, false} {
			synctest.Test(t, func(t *testing.T) {
				t.Log(name, changes)
				a, b, n := twoBuiltIn(t)
				breakIt(a)
				n.expect(6*time.Second, 1)
				if changes {
					b.set(2, 2)
					n.expect(2*headStart, 2)
				} else {
					b.set(2, 1)
					n.expect(overdue, 2)
				}
				b.set(3, 3)
				n.expect(0, 3)
			})
		}
	}
}

func TestARestoreIsFollowedThroughTheBuiltInServers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b, n := twoBuiltIn(t)
		a.set(900, 9)
		for range 3 {
			n.expect(11*time.Second, 900)
			b.set(50, 5)
		}
		n.expect(2*headStart, 50)
		b.set(51, 6)
		n.expect(0, 51)
	})
}

func TestAWrongClockTakesNoNodeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ahead, stuck := &master{}, &master{}
		stuck.publish(12)
		ahead.publish(13)
		n := startNode(t, scratch(t), ahead, stuck)
		n.expect(time.Second, 13)
		ahead.fail(stall)

		// The stuck master's clock is set back, and its file looks new to a puller that starts.
		n.expect(time.Hour, 13)
		n.stop()
		stuck.change(func() { stuck.skew = -time.Hour })
		n = startNode(t, n.path, ahead, stuck)
		n.expect(time.Hour, 13)
		n.stop()

		// The node's clock jumps, and a master that lags is catching up.
		labtest.Check(t, os.Chtimes(n.path, time.Time{}, time.Now().Add(-24*time.Hour)))
		stuck.publish(11)
		n = startNode(t, n.path, ahead, stuck)
		n.expect(time.Second, 13)
		stuck.publish(12)
		n.expect(time.Minute, 13)

		// Renewals that go on are a restore.
		stuck.publish(12)
		n.expect(time.Second, 12)
	})
}

func TestOnceGoesBackOnlyAfterSeeingRenewals(t *testing.T) {
	for _, renewing := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			m, n := &master{}, &node{t: t, path: scratch(t)}
			labtest.Check(t, os.WriteFile(n.path, []byte(text(900, time.Now())), 0o600), os.Chtimes(n.path, time.Time{}, time.Now()))
			time.Sleep(time.Hour)
			m.publish(50)
			p, err := New(Options{URLs: []string{"http://localhost/"}, To: n.path, Once: true, Timeout: time.Minute}, slog.New(slog.NewTextHandler(n, nil)))
			labtest.Check(t, err)
			p.client.Transport = direct(func(w http.ResponseWriter, r *http.Request) {
				if renewing {
					m.publish(50)
				}
				m.ServeHTTP(w, r)
			})
			if err := p.Run(t.Context()); (err == nil) != renewing {
				t.Errorf("renewing %v: %v", renewing, err)
			}
			n.expect(0, map[bool]int{true: 50, false: 900}[renewing])
		})
	}
}

// direct calls a handler in the place of a connection.
type direct http.HandlerFunc

func (d direct) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	d(w, r)
	return w.Result(), nil
}
