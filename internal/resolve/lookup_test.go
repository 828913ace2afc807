package resolve

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/services"
)

// resolverOf searches prod and then staging. say gives a name's addresses, or NX, NODATA, FAIL or SILENT.
func resolverOf(ttl time.Duration, say func(name string, family services.Family) string) Resolver {
	return Resolver{
		hosts:  func(context.Context, string) []netip.Addr { return nil },
		search: func(host string) []string { return []string{host + ".prod.", host + ".staging."} },
		ask: func(ctx context.Context, name string, family services.Family) reply {
			switch text := say(name, family); text {
			case "NX":
				return reply{outcome: noSuchName}
			case "NODATA":
				return reply{}
			case "FAIL":
				return reply{outcome: failed, cause: text}
			case "SILENT":
				select {
				case <-ctx.Done():
				case <-time.After(10 * time.Second):
				}
				return reply{outcome: timedOut, cause: text}
			default:
				found := slices.DeleteFunc(addresses(text), func(a netip.Addr) bool { return !family.Has(a) })
				return reply{addresses: found, ttl: ttl}
			}
		},
	}
}

func TestOnlyNoSuchNameGoesDownTheSearchList(t *testing.T) {
	const staging, old = "10.0.0.9", "10.0.0.1 fd00::1"
	for _, c := range []struct {
		v4, v6, last, want string
		warns              bool
	}{
		{"NX", "NX", old, staging, false},
		{"FAIL", "FAIL", old, old, true},
		{"SILENT", "SILENT", old, old, true},
		{"FAIL", "NX", old, old, true},
		{"NX", "FAIL", old, old, true},
		{"NODATA", "NODATA", old, old, true},
		{"FAIL", "fd00::2", old, "10.0.0.1 fd00::2", true},
		{"10.0.0.2", "SILENT", old, "10.0.0.2 fd00::1", true},
		{"NODATA", "fd00::2", old, "fd00::2", false},
		{"127.0.0.1", "NODATA", old, old, true},
		{"10.0.0.2", "FAIL", "", "10.0.0.2", false},
		{"FAIL", "NODATA", "", "", true},
		{"NODATA", "FAIL", "", "", true},
		{"NODATA", "NODATA", "", staging, false},
		{"NX", "FAIL", "", staging, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := resolverOf(0, func(name string, family services.Family) string {
				if name == "db.staging." {
					return staging
				}
				return [...]string{c.v4, c.v6}[family]
			})
			var last Answer
			if c.last != "" {
				last = Answer{Addresses: addresses(c.last), Name: "db.prod."}
			}
			got, _ := r.lookup(t.Context(), "db", last)
			if !slices.Equal(got.Addresses, addresses(c.want)) || (got.Error != "") != c.warns {
				t.Errorf("%v: got %v", c, got)
			}
		})
	}
}

func TestAServerThatDropsIPv6QuestionsDelaysLittle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := resolverOf(0, func(name string, family services.Family) string {
			if family == services.IPv6 {
				return "SILENT"
			}
			return map[string]string{"db.prod.": "NX", "db.staging.": "10.0.0.9"}[name]
		})
		start := time.Now()
		got, _ := r.lookup(t.Context(), "db", Answer{})
		if took := time.Since(start); len(got.Addresses) != 1 || got.Error != "" || took > 5*time.Second {
			t.Errorf("got %v after %s", got, took)
		}
	})
}

func numbered(prefix string, n int) (hosts []string) {
	for i := range n {
		hosts = append(hosts, fmt.Sprintf("%s%04d", prefix, i))
	}
	return hosts
}

func addressesOf(f *Follower, host string) string {
	synctest.Wait()
	answers := f.Answers()
	return fmt.Sprint(answers[host].Addresses)
}

func TestADeadZoneDelaysNoOtherName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		f := Follow(resolverOf(time.Second, func(name string, _ services.Family) string {
			if strings.HasPrefix(name, "dead") {
				return "SILENT"
			}
			return fmt.Sprint("10.0.0.", 1+int(time.Since(start)/(10*time.Second)))
		}), nil, func() {})
		defer f.Set()
		hosts := append(numbered("dead", 700), "live")
		for step := range 5 {
			edited := fmt.Sprint("new", step)
			f.Set(append(slices.Clip(hosts), edited)...)
			time.Sleep(1500 * time.Millisecond)
			want := fmt.Sprintf("[10.0.0.%d]", step+1)
			if got := addressesOf(f, edited); got != want {
				t.Errorf("%s has %s, want %s", edited, got, want)
			}
			time.Sleep(3500 * time.Millisecond)
			if got := addressesOf(f, "live"); got != want {
				t.Errorf("the live name has %s, want %s", got, want)
			}
			time.Sleep(5 * time.Second)
		}
	})
}

func TestLookupsKeepToTheTTLWithinBounds(t *testing.T) {
	for _, c := range []struct {
		names      int
		ttl, pause time.Duration
	}{
		{1, 0, shortestPause},
		{1, 20 * time.Second, 20 * time.Second},
		{1, time.Hour, longestPause},
		{500, time.Minute, time.Minute},
		{2000, time.Hour, pauseLimit},
	} {
		synctest.Test(t, func(t *testing.T) {
			var queries atomic.Int32
			f := Follow(resolverOf(c.ttl, func(string, services.Family) string { queries.Add(1); return "10.0.0.1" }), nil, func() {})
			defer f.Set()
			f.Set(numbered("name", c.names)...)
			expect := func(rounds int) {
				t.Helper()
				synctest.Wait()
				if got := int(queries.Load()); got != 2*rounds*c.names {
					t.Errorf("%v: %d queries, want %d rounds", c, got, rounds)
				}
			}
			time.Sleep(c.pause - 1)
			expect(1)
			time.Sleep(c.pause / 5)
			expect(2)
			pending := f.Refresh()
			expect(3)
			if pending() {
				t.Error("the refresh has not ended")
			}
		})
	}
}

func TestAnAddressIsNotForgottenWhileDNSIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var says atomic.Value
		says.Store("10.0.0.1")
		r := resolverOf(time.Second, func(string, services.Family) string { return says.Load().(string) })
		f := Follow(r, nil, func() {})
		f.Set("dropped", "returns", "stays")
		synctest.Wait()
		says.Store("FAIL")
		f.Set("stays")
		time.Sleep(time.Hour)
		f.Set("returns", "stays")
		time.Sleep(2 * unusedTime)
		defer f.Set()
		dir := t.TempDir()
		memory := Memory{f.Answers(), map[services.Name][]services.Endpoint{{Namespace: "shop", Name: "db"}: nil}}
		if err := memory.Save(dir); err != nil {
			t.Fatal(err)
		}
		want := Answers{}
		for _, host := range []string{"returns", "stays"} {
			want[host] = Answer{Addresses: addresses("10.0.0.1"), Name: host + ".prod."}
		}
		if got := Recall(dir).Answers; !reflect.DeepEqual(got, want) {
			t.Errorf("it remembers %v", got)
		}
	})
}
