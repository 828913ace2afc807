package source

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// hundred has ten files of ten services.
func hundred(t *testing.T, settings string) *world {
	t.Helper()
	w := newWorld(t, settings)
	for i := range 10 {
		w.edit(fmt.Sprintf("%d.toml", i), toml(many(10*i+1, 10*i+10, ">1")))
	}
	return w
}

func (w *world) deleteFiles(first, last int) {
	for i := first; i <= last; i++ {
		w.edit(fmt.Sprintf("%d.toml", i), "")
		w.pass(200 * time.Millisecond)
	}
}

func (w *world) holds(want bool) {
	w.t.Helper()
	if w.Held != want {
		w.t.Fatalf("held is %v; problems: %v", w.Held, w.Problems)
	}
}

func TestBrakeNeedsMoreThanTheShareAndMoreThanTen(t *testing.T) {
	for _, c := range []struct {
		settings   string
		from, left int
		held       bool
	}{
		{"", 10, 0, false}, {"", 11, 0, true}, {"", 100, 50, false}, {"", 100, 49, true},
		{"max_removal = 1", 100, 0, false}, {"max_removal = 0.1", 200, 179, true}, {"max_removal = 0", 200, 190, false},
	} {
		for _, write := range []struct {
			name string
			text func(string) string
		}{{"a.toml", toml}, {"a.json", exported}} {
			for _, rest := range []string{"", many(c.left+1, c.from, "")} {
				w := newWorld(t, c.settings, write.name, write.text(many(1, c.from, ">1")))
				before := w.Catalog.Revision()
				w.edit(write.name, write.text(many(1, c.left, ">1")+" "+rest))
				w.pass(time.Hour)
				if w.Held != c.held || (w.Catalog.Revision() == before) != c.held {
					t.Errorf("%+v in %s, emptied %v: held is %v, with %d services", c, write.name, rest != "", w.Held, len(w.Catalog.Services()))
				}
			}
		}
	}
}

func TestBrakeHoldsFilesDeletedOneByOne(t *testing.T) {
	w := hundred(t, "")
	w.deleteFiles(0, 9)
	w.pass(time.Hour)
	w.counts(100)
	w.problems("100 of 100 services*reload --force")

	// Neither more services, nor a reload, nor a restart lets go.
	w.edit("more.toml", toml(many(101, 250, ">1")))
	w.reload(false)
	w.restart(t.TempDir(), nil)
	w.counts(250)
	w.holds(true)

	w.reload(true)
	w.counts(150)
	w.problems()
	w.holds(false)
}

func TestBrakeHoldsFilesEmptiedOneByOne(t *testing.T) {
	for name, rest := range map[string]func(i int) string{
		"of endpoints": func(i int) string { return many(10*i+1, 10*i+10, "") },
		"of services":  func(int) string { return "" },
	} {
		t.Run(name, func(t *testing.T) {
			w := hundred(t, "")
			for i := range 10 {
				w.edit(fmt.Sprintf("%d.toml", i), toml(rest(i)))
				w.pass(200 * time.Millisecond)
			}
			w.pass(time.Hour)
			w.serves(many(1, 100, ">1"))
			w.restart(t.TempDir(), nil)
			w.serves(many(1, 100, ">1"))
			w.problems("100 of 100")
			w.reload(true)
			w.counts(10 * len(strings.Fields(rest(0))))
			w.problems()
		})
	}
}

func TestStreamOfRemovalsStarvesNone(t *testing.T) {
	w := hundred(t, "")
	for i := 1; i <= 20; i++ {
		w.edit("0.toml", toml(many(2+i, 10, ">1")), "1.toml", toml(many(max(11, 2+i), 20, ">1")))
		w.pass(200 * time.Millisecond)
	}
	if first := w.Catalog.Services()[0].Name.Name; first == "s001" {
		t.Error("the first removal still waits after 4 s")
	}
}

func TestPuttingFilesBackOneByOneTakesNothingDown(t *testing.T) {
	for name, without := range map[string]string{"deleted": "", "emptied": toml("")} {
		t.Run(name, func(t *testing.T) {
			w := hundred(t, "")
			for i := range 10 {
				w.edit(fmt.Sprintf("%d.toml", i), without)
			}
			for i := range 10 {
				w.pass(time.Minute)
				if i == 7 {
					w.restart(t.TempDir(), nil)
				}
				w.counts(100)
				w.holds(true)
				// The last comes back one service short, which is a change of its own.
				w.edit(fmt.Sprintf("%d.toml", i), toml(many(10*i+1, min(99, 10*i+10), ">2")))
			}
			w.pass(time.Minute)
			w.serves(many(1, 99, ">2"))
			w.problems()
		})
	}
}

func TestNextGoodExportEndsAHold(t *testing.T) {
	w := newWorld(t, "", "a.json", exported(many(1, 20, ">1")))
	w.edit("a.json", exported(""))
	w.pass(time.Minute)
	w.holds(true)
	w.edit("a.json", exported(many(1, 19, ">2")))
	w.pass(time.Minute)
	w.serves(many(1, 19, ">2"))

	w.edit("a.json", "")
	w.pass(time.Minute)
	w.holds(true)
	w.edit("tuesday.json", exported(many(1, 18, ">3")))
	w.pass(time.Minute)
	w.serves(many(1, 18, ">3"))
	w.problems()
}

func TestDirectoryFilledAnewEndsAHold(t *testing.T) {
	w := hundred(t, "")
	w.deleteFiles(0, 5)
	w.holds(true)
	w.edit("9.toml", toml(many(91, 100, ">2")))
	if got := w.Catalog.Services()[99].Endpoints[0].String(); got != "10.0.0.2" {
		t.Errorf("a change in another file waits: the endpoint is %s", got)
	}
	w.edit("renamed.toml", toml(many(1, 50, ">1")))
	w.counts(100)
	w.pass(time.Second)
	w.counts(90)
	w.problems()
}

func TestBrakeHoldsWhatCameWhileTheDaemonWasDown(t *testing.T) {
	w := hundred(t, "")
	w.restart(t.TempDir(), func() {
		for i := range 6 {
			w.put(fmt.Sprintf("%d.toml", i), toml(""))
		}
	})
	w.counts(100)
	w.holds(true)
}

func TestBrakeIgnoresAMassMove(t *testing.T) {
	w := hundred(t, "")
	w.edit("all.toml", toml(many(1, 100, ">2")))
	w.deleteFiles(0, 9)
	w.holds(false)
	w.pass(time.Second)
	w.serves(many(1, 100, ">2"))
	w.problems()
}

func TestBrakeHoldsAnExportOfEndpointsAlone(t *testing.T) {
	all := many(1, 20, ">1")
	for _, text := range []string{"", objects("s001@1>1", false, true)} {
		w := newWorld(t, "", "services.json", objects(all, true, false), "slices.json", objects(all, false, true))
		w.edit("slices.json", text)
		w.pass(time.Hour)
		w.serves(all)
		w.holds(true)
	}
}

func TestBrakeHoldsAnOverride(t *testing.T) {
	w := hundred(t, "")
	w.editSettings("[overrides.\"*\"]\nendpoints = []")
	w.serves(many(1, 100, ">1"))
	w.problems("stillproxy.toml*held")
	w.holds(true)
	w.reload(true)
	w.serves(many(1, 100, ""))
}
