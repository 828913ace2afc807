package jsonstream

import (
	"strings"
	"testing"
)

// Each read starts just below the limit, to keep the input short.
func TestTheLimitIsOnOneValueAndNotOnTheList(t *testing.T) {
	read := func(elements string) error {
		s := New("a.json", strings.NewReader("["+elements+"]"))
		s.input.pending = maxValue - 2*readSize
		return s.Elements(s.Skip)
	}
	if err := read(strings.Repeat(`"a",`, 2*readSize) + "1"); err != nil {
		t.Errorf("many short values: %v", err)
	}
	if err := read(`"` + strings.Repeat("a", 8*readSize) + `"`); err == nil || !strings.Contains(err.Error(), "limit of 64 MiB") {
		t.Errorf("one long value: %v", err)
	}
}
