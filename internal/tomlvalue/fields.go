package tomlvalue

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Fields are the keys that a table may have, in lower case, each followed by where its value goes.
// That is a [Reader], or a pointer to a string, a bool, a port (uint16), addresses or ranges.
type Fields []any

// Reader stores a value, or reports what is wrong with it.
type Reader = func(Value)

// Keys lists the keys in order.
func (f Fields) Keys() (keys []string) {
	for pair := range slices.Chunk(f, 2) {
		keys = append(keys, pair[0].(string))
	}
	return keys
}

// find returns the fields from the key on, or nil.
func (f Fields) find(key string) Fields {
	for ; len(f) > 0; f = f[2:] {
		if f[0].(string) == key {
			return f
		}
	}
	return nil
}

// onStack is how many values of a table or list are read with no allocation.
const onStack = 8

// Advice words the errors of one kind of table.
type Advice struct {
	// Aliases gives the known key for other programs' words, which are written
	// in lower case without '_' and '-'. They are suggested, not accepted.
	Aliases map[string]string
	// Guess has a misspelt key read as the one suggested for it, so that no
	// second error calls that one missing.
	Guess bool
	// Example is shown when the value is not a table.
	Example string
}

// Given lists the known keys that a table has, in the order of the file.
type Given []GivenKey

// GivenKey is one key of a table.
type GivenKey struct {
	Key    string
	Line   int
	Failed bool // something is wrong with its value
}

// Has reports whether the key was given.
func (g Given) Has(key string) bool {
	return slices.ContainsFunc(g, func(k GivenKey) bool { return k.Key == key })
}

// Failed reports whether the value of one of the keys is wrong. Without keys, all count.
func (g Given) Failed(keys ...string) bool {
	return slices.ContainsFunc(g, func(k GivenKey) bool { return k.Failed && (keys == nil || slices.Contains(keys, k.Key)) })
}

// Read stores the values of a table's known keys, whatever their letter case, and reports the others.
func (v Value) Read(advice *Advice, fields Fields) (given Given) {
	if !v.IsTable() {
		v.Fail("%s: %s is not a table: write %s", v.Key, v, advice.Example)
		return nil
	}
	var suggested []string
	given = make(Given, 0, min(len(v.node.children), len(fields)/2))
	for _, field := range v.appendChildren(make([]Value, 0, onStack)) {
		key := strings.ToLower(field.Key)
		if fields.find(key) == nil {
			key = field.unknown(advice, fields)
			if key == "" || !advice.Guess || slices.Contains(suggested, key) {
				continue
			}
			suggested = append(suggested, key)
			if v.Has(key) {
				continue
			}
			field.guessed = true
		} else if given.Has(key) {
			field.Fail("%s is given twice: keep one", key)
			continue
		}
		// The file's own text would stay in memory for each service.
		pair := fields.find(key)
		field.Key = pair[0].(string)
		before := v.file.failures
		readerOf(pair[1])(field)
		given = append(given, GivenKey{field.Key, field.Line, v.file.failures > before})
	}
	return given
}

func readerOf(target any) Reader {
	switch target := target.(type) {
	case *string:
		return One(target, Text)
	case *bool:
		return One(target, Bool)
	case *uint16:
		return One(target, Port)
	case *[]netip.Addr:
		return List(target, Address)
	case *[]netip.Prefix:
		return List(target, Range)
	}
	return target.(Reader)
}

// ErrSkip leaves a value out silently. A converter returns it when it has reported the problems itself.
var ErrSkip = errors.New("the value is left out")

// One returns a reader that stores the converted value. After an error, target stays as it is.
func One[T any](target *T, convert func(Value) (T, error)) Reader {
	return func(v Value) {
		if converted, err := convert(v); v.check(err) {
			*target = converted
		}
	}
}

// List returns a reader that stores those items that can be converted.
// Where none of them can, target stays as it is.
func List[T any](target *[]T, convert func(Value) (T, error)) Reader {
	return func(v Value) {
		items := v.appendItems(make([]Value, 0, onStack))
		list := slices.Grow([]T(nil), len(items))
		for _, item := range items {
			if converted, err := convert(item); item.check(err) {
				list = append(list, converted)
			}
		}
		if len(list) > 0 || len(items) == 0 {
			*target = list
		}
	}
}

// Word returns a reader for the words that parse knows.
func Word[T any](target *T, parse func(string) (T, error)) Reader {
	return One(target, func(v Value) (T, error) {
		if v.isText() {
			return parse(v.Peek())
		}
		return parse(v.String())
	})
}

// check reports a converter's error, and returns true if there is none.
func (v Value) check(err error) bool {
	if err != nil && !errors.Is(err, ErrSkip) {
		v.Fail("%s: %v", v.Key, err)
	}
	return err == nil
}

// unknown reports a key, and returns the one suggested, if any.
func (v Value) unknown(advice *Advice, fields Fields) string {
	if v.file.unlisted > 0 {
		v.Fail("unknown key") // only counted
		return ""
	}
	const longest = 40 // of a key worth comparing
	typed := plain(v.Key)
	nearest, distance := advice.Aliases[typed], 0
	if nearest == "" {
		distance = maxKeyLength
		for _, known := range fields.Keys() {
			if d := levenshtein.ComputeDistance(typed[:min(len(typed), longest)], plain(known)); d < distance {
				nearest, distance = known, d
			}
		}
	}
	hint, misplaced := v.file.Hints[strings.ToLower(v.Key)]
	switch {
	case misplaced && distance > 1:
		v.Fail("unknown key %s here: %s", Quote(v.Key), hint)
	case distance <= max(2, len(typed)/3) && distance < len(typed) && len(typed) <= longest:
		v.Fail("unknown key %s: did you mean %q?", Quote(v.Key), nearest)
		return nearest
	default:
		v.Fail("unknown key %s: remove it, or use one of %s", Quote(v.Key), strings.Join(fields.Keys(), ", "))
	}
	return ""
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

func plain(key string) string { return separators.Replace(strings.ToLower(key)) }
