package conditions

import (
	"fmt"
	"maps"
	"slices"
)

// Code names a kind of condition, such as "overlay-down". Scripts and alerts
// rely on it, so it never changes.
type Code string

// Effect says how grave a kind of condition is.
type Effect uint8

// The effects, from the mildest to the gravest.
const (
	// Unavailable means that one service cannot answer, as may be meant. It changes no state.
	Unavailable Effect = iota
	// Note is a warning. It changes no state.
	Note
	// Stale means that something is not as it was asked for, and the last good goes on serving.
	Stale
	// Exposed means that connections still work, but a safeguard such as fail-over does not.
	Exposed
	// LosesTraffic means that some connections fail.
	LosesTraffic
	// Failing means that the kernel's rules do not match the active configuration.
	Failing
)

var effects = map[Code]Effect{}

// Define declares a code. Call it once, for a package-level variable.
func Define(code Code, effect Effect) Code {
	if _, taken := effects[code]; taken {
		panic("two conditions are called " + code)
	}
	effects[code] = effect
	return code
}

// Codes lists every code that has been defined, in order.
func Codes() []Code { return slices.Sorted(maps.Keys(effects)) }

// Effect returns the code's effect. An unknown code is never taken for a mere warning.
func (c Code) Effect() Effect {
	if effect, known := effects[c]; known {
		return effect
	}
	return Stale
}

// New returns a condition of the node.
func (c Code) New(format string, args ...any) Condition { return c.In("", format, args...) }

// In returns a condition of a file.
func (c Code) In(file, format string, args ...any) Condition {
	return Condition{Code: c, File: file, Message: fmt.Sprintf(format, args...)}
}

// Of returns copies of the conditions that have this code, for errors that a parser found.
func (c Code) Of(list ...Condition) []Condition {
	list = slices.Clone(list)
	for i := range list {
		list[i].Code = c
	}
	return list
}
