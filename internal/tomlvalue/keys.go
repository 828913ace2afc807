package tomlvalue

import (
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Keys are the keys that one kind of table may have.
type Keys struct {
	Known []string // in lower case; at most 64
	// Aliases gives the known key for other programs' words, which are written
	// in lower case without '_' and '-'. They are suggested, not accepted.
	Aliases map[string]string
	// Guess has a misspelt key visited as the one suggested for it, so that no
	// second error calls that one missing.
	Guess bool
	// Example is shown when the value is not a table.
	Example string
}

// Fields visits the known keys of a table, whatever their letter case, and
// reports the others.
func (v Value) Fields(keys *Keys, visit func(Value)) {
	if !v.IsTable() {
		v.Fail("%s: %s is not a table: write %s", v.Key, v, keys.Example)
		return
	}
	var seen, suggested uint64
	v.Entries(func(field Value) {
		i := slices.Index(keys.Known, strings.ToLower(field.Key))
		switch {
		case i < 0:
			i = field.unknown(keys)
			if i < 0 || !keys.Guess || suggested&(1<<i) != 0 {
				return
			}
			if suggested |= 1 << i; v.Has(keys.Known[i]) {
				return
			}
			field.guessed = true
		case seen&(1<<i) != 0:
			field.Fail("%s is given twice: keep one", keys.Known[i])
			return
		default:
			seen |= 1 << i
		}
		field.Key = keys.Known[i]
		visit(field)
	})
}

// unknown reports a key, and returns the index of the one suggested, or -1.
func (v Value) unknown(keys *Keys) int {
	if v.file.count >= maxProblems {
		v.Fail("unknown key") // only counted
		return -1
	}
	typed := plain(v.Key)
	nearest, distance := slices.Index(keys.Known, keys.Aliases[typed]), 0
	if nearest < 0 {
		nearest, distance = keys.nearest(typed)
	}
	hint, misplaced := v.file.Hints[strings.ToLower(v.Key)]
	switch {
	case misplaced && distance > 1:
		v.Fail("unknown key %s here: %s", Quote(v.Key), hint)
	case nearest >= 0 && distance <= max(2, len(typed)/3) && distance < len(typed):
		v.Fail("unknown key %s: did you mean %q?", Quote(v.Key), keys.Known[nearest])
		return nearest
	default:
		v.Fail("unknown key %s: remove it, or use one of %s", Quote(v.Key), strings.Join(keys.Known, ", "))
	}
	return -1
}

func (k *Keys) nearest(typed string) (index, distance int) {
	const longest = 40 // of a key worth comparing
	index, distance = -1, maxKeyLength
	if len(typed) > longest {
		return index, distance
	}
	for i, known := range k.Known {
		if d := levenshtein.ComputeDistance(typed, plain(known)); d < distance {
			index, distance = i, d
		}
	}
	return index, distance
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

func plain(key string) string { return separators.Replace(strings.ToLower(key)) }
