package history

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// undoes checks what a rollback would put back, as "a.toml@2", or else why it refuses.
func (n *node) undoes(since time.Duration, want string) {
	n.t.Helper()
	var got []string
	undo, err := n.Undo(0, since)
	if err == nil {
		for _, v := range undo.Versions {
			got = append(got, fmt.Sprintf("%s@%d", filepath.Base(v.Path), v.Change))
		}
	}
	if err == nil && strings.Join(got, " ") != want || err != nil && !strings.Contains(err.Error(), want) {
		n.t.Errorf("got %v, %v; want %s", got, err, want)
	}
}

// edited has had one good edit, of a.toml, which is change 1.
func edited(t *testing.T) *node {
	n := newNode(t, "a.toml", service("x", 1, 80), "b.toml", service("y", 2, 80))
	n.edit("a.toml", service("x", 1, 81))
	return n
}

func TestTheLastChangeOrARefusal(t *testing.T) {
	wrong := service("y", 2, 81)
	for name, c := range map[string]struct {
		steps func(n *node)
		want  string
	}{
		"an edit":           {func(n *node) { n.edit("b.toml", wrong) }, "b.toml@2"},
		"a deletion":        {func(n *node) { n.edit("b.toml", "") }, "b.toml@2"},
		"a comment":         {func(n *node) { n.edit("c.toml", "# notes") }, "a.toml@1"},
		"a restart":         {func(n *node) { n.edit("b.toml", wrong); n.restart() }, "b.toml@2"},
		"a full disk":       {func(n *node) { n.breakDisk(); n.edit("b.toml", wrong) }, "b.toml@2"},
		"and a restart":     {func(n *node) { n.breakDisk(); n.edit("b.toml", wrong); n.restart() }, "the history missed it"},
		"apply":             {func(n *node) { n.write("b.toml", wrong); n.restart() }, "the history missed it"},
		"apply, a comment":  {func(n *node) { n.write("b.toml", wrong); n.restart(); n.edit("c.toml", "#") }, "the history missed it"},
		"apply and an edit": {func(n *node) { n.write("c.toml", "#"); n.restart(); n.edit("b.toml", wrong) }, "b.toml@2"},
		"nothing remembered": {func(n *node) {
			n.current = nil
			n.restart()
			n.edit("b.toml", wrong)
		}, "the history missed it"},
		"new settings":        {func(n *node) { n.edit("../stillproxy.toml", "masquerade_all = true") }, "stillproxy.toml@2"},
		"a rejected file":     {func(n *node) { n.edit("c.toml", "[oops") }, "c.toml, was rejected"},
		"and then a good one": {func(n *node) { n.edit("c.toml", "[oops"); n.edit("c.toml", "#") }, "a.toml@1"},
		"rejected long before": {func(n *node) {
			n.edit("c.toml", "[oops")
			n.edit("b.toml", wrong)
			n.restart()
			n.edit() // a start records the rejection again
		}, "b.toml@3"},
		"repaired while down": {func(n *node) { n.edit("c.toml", "[oops"); n.write("c.toml", ""); n.restart() }, "a.toml@1"},
		"rejected with it":    {func(n *node) { n.edit("c.toml", "[oops", "b.toml", wrong) }, "b.toml@2"},
	} {
		t.Run(name, func(t *testing.T) {
			n := edited(t)
			c.steps(n)
			n.undoes(0, c.want)
		})
	}
}

func TestAHistoryThatCannotBeWrittenIsAConditionUntilItIs(t *testing.T) {
	n := edited(t)
	repair := n.breakDisk()
	n.edit("b.toml", service("y", 2, 81))
	n.writer.Flush(t.Context())
	if !n.failing.Load() {
		t.Error("there is no condition")
	}
	repair()
	n.writer.Flush(t.Context())
	if n.failing.Load() {
		t.Error("the condition stays")
	}
	n.restart()
	n.undoes(0, "b.toml@2")
}

func TestSinceTakesEachFileBackToItsFirstChangeInThatTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := edited(t)
		time.Sleep(time.Hour)
		n.undoes(time.Minute, "no change to a file other than an export in the last 1m")
		for port := range 3 {
			n.edit("b.toml", service("y", 2, 90+port))
			time.Sleep(time.Second)
		}
		n.edit("c.toml", service("z", 3, 80))
		n.undoes(time.Minute, "b.toml@2 c.toml@5")
		n.undoes(1500*time.Millisecond, "b.toml@4 c.toml@5")
		n.undoes(2*time.Hour, "a.toml@1 b.toml@2 c.toml@5")

		// A gap matters only if it may lie within the time.
		time.Sleep(time.Hour)
		n.write("c.toml", service("z", 3, 81))
		n.restart()
		n.edit("a.toml", service("x", 1, 82))
		n.undoes(time.Minute, "the history missed it")
		time.Sleep(time.Hour)
		n.edit("a.toml", service("x", 1, 83))
		n.undoes(time.Minute, "a.toml@7")
	})
}

func TestARollbackThatWouldNotBeExactIsRefused(t *testing.T) {
	for want, files := range map[string][]string{
		"":                                  {"a.toml", service("x", 1, 80)},
		"default/y, which it did not touch": {"a.toml", service("x", 1, 80), "b.toml", ""},
		"a.toml:5":                          {"a.toml", service("x", 1, 80) + "oops"},
	} {
		n := edited(t)
		undo, err := n.Undo(0, 0)
		check(t, err)
		before := n.current
		n.write(files...)
		if err := undo.Check(before, n.current); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if err := undo.Check(n.current, before); err == nil || !strings.Contains(err.Error(), "just now") {
			t.Errorf("after another save: %v", err)
		}
	}
}
