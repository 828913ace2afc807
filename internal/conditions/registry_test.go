package conditions

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

var (
	idle    = Define("idle", Unavailable)
	odd     = Define("odd", Note)
	blocked = Define("blocked", Stale)
	locked  = Define("locked", Failing)
)

func TestAnOwnerReplacesOnlyItsOwn(t *testing.T) {
	changes := 0
	r := NewRegistry(func() { changes++ })
	r.Set("a", odd.New("1"), blocked.New("2"))
	r.Reporter("b")(locked.New("3"), odd.New("4"))
	r.Set("a", odd.New("1"), blocked.New("2"))
	before := r.All()
	r.Set("a")
	if got := fmt.Sprint(before, r.All(), changes); got != "[3 2 1 4] [3 4] 3" {
		t.Errorf("got %s", got)
	}
}

func TestSinceOutlastsNewWordsButNotAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, began := NewRegistry(func() {}), time.Now()
		for _, step := range []struct {
			list []Condition
			want string
		}{
			{[]Condition{odd.In("a", "first words")}, "[0s]"},
			{[]Condition{odd.In("a", "other words"), odd.In("b", "another file")}, "[0s 1s]"},
			{[]Condition{odd.In("b", "another file")}, "[1s]"},
			{[]Condition{blocked.In("b", "another code"), odd.In("a", "again")}, "[3s 3s]"},
		} {
			r.Set("files", step.list...)
			var got []time.Duration
			for _, c := range r.All() {
				got = append(got, c.Since.Sub(began))
			}
			if fmt.Sprint(got) != step.want {
				t.Errorf("%v: got %v, want %s", step.list, got, step.want)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestSplitGoesByTheEffect(t *testing.T) {
	problems, warnings := Split([]Condition{idle.New("1"), odd.New("2"), blocked.New("3"), {Message: "4"}})
	if got := fmt.Sprint(problems, warnings); got != "[3 4] [2]" || problems[0].Kind != HeldChange {
		t.Errorf("got %s, of kind %q", got, problems[0].Kind)
	}
}
