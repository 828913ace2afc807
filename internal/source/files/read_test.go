package files

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/testing/fixtures"
)

func TestLargeExportIsDecodedAgainOnlyWhenItsBytesChange(t *testing.T) {
	text, err := os.ReadFile(fixtures.Path("shop/kubectl.json"))
	if err != nil {
		t.Fatal(err)
	}
	text = append(text, bytes.Repeat([]byte(" "), quickSize)...)
	path := filepath.Join(t.TempDir(), "export.json")
	save := func(text []byte, previous *Content) *Content {
		if err := os.WriteFile(path, text, 0o644); err != nil {
			t.Fatal(err)
		}
		a := read(t.Context(), job{path: path, from: path, previous: previous, patient: true}, &Options{})
		if a.Content == nil || len(a.Content.Problems) > 0 {
			t.Fatalf("the export was not read: %+v", a)
		}
		return a.Content
	}
	first := save(text, nil)
	if save(text, first) != first {
		t.Error("the same bytes were decoded again")
	}
	if save(bytes.ReplaceAll(text, []byte("172.20.10.130"), []byte("172.20.10.139")), first) == first {
		t.Error("a change of the same size went unnoticed")
	}
}

func TestPace(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		apart, longestWait time.Duration
		fewest, most       int // scans in 2 s
	}{{500 * ms, ms, 4, 4}, {80 * ms, 20 * ms, 25, 25}, {30 * ms, 50 * ms, 7, 12}, {5 * ms, 50 * ms, 7, 10}} {
		var p pace
		start, scans := time.Unix(1e9, 0), 0
		for passed := time.Duration(0); passed < 2*time.Second; passed += ms {
			now := start.Add(passed)
			if due := p.due(); !due.IsZero() && !due.After(now) {
				p.take()
				p.changed(now)
				scans++
			}
			if passed%c.apart != 0 {
				continue
			}
			if p.event(now); p.due().Sub(now) > c.longestWait {
				t.Fatalf("with changes %s apart, the last would wait %s", c.apart, p.due().Sub(now))
			}
		}
		if scans < c.fewest || scans > c.most {
			t.Errorf("changes %s apart gave %d scans", c.apart, scans)
		}
	}
}

// age makes all work look as if it had last shown life that much earlier.
func (s *Scanner) age(by time.Duration) {
	for w, last := range s.underWay.Range {
		s.underWay.Store(w, last.(time.Time).Add(-by))
	}
}

func TestOnlyWorkWithNoSignOfLifeIsStalled(t *testing.T) {
	u := NewScanner(nil)
	expect := func(want string) {
		t.Helper()
		if got := fmt.Sprint(u.Stalled(time.Now())); !strings.HasPrefix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	none := fmt.Sprint([]conditions.Condition{})
	alive, end := u.begin("large.db")
	u.age(stallTime)
	expect("[large.db: reading it has hung")
	alive()
	expect(none)

	_, endTurn := u.begin("")
	u.age(stallTime)
	end()
	expect("[looking at the sources has hung")
	endTurn()
	expect(none)
}
