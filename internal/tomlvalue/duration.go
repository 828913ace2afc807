package tomlvalue

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Duration reads a text such as "90s", or a number of seconds. It warns of a
// number that looks like milliseconds: whole thousands that make no whole hours.
func Duration(v Value) (time.Duration, error) {
	return duration(v, func(d time.Duration) bool { return d%(1000*time.Second) == 0 && d%time.Hour != 0 })
}

// ShortDuration is Duration for a key that is usually a few seconds, where any
// large number looks like milliseconds.
func ShortDuration(v Value) (time.Duration, error) {
	return duration(v, func(d time.Duration) bool { return d >= 100*time.Second })
}

func duration(v Value, likeMilliseconds func(time.Duration) bool) (time.Duration, error) {
	text := strings.ToLower(strings.ReplaceAll(v.Peek(), " ", ""))
	if seconds, err := strconv.ParseFloat(text, 64); err == nil && seconds >= 0 && seconds < 1e9 {
		d := time.Duration(math.Round(seconds * float64(time.Second)))
		if likeMilliseconds(d) {
			v.Warn(`%s = %v is %s, as a bare number counts seconds: write "%vms" if you mean milliseconds, or else "%[4]vs"`,
				v.Key, v, d, strconv.FormatFloat(seconds, 'f', -1, 64))
		}
		return d, nil
	}
	if d, err := time.ParseDuration(text); err == nil && d >= 0 {
		return d, nil
	}
	return 0, fmt.Errorf(`%s is not a duration: write one such as "500ms", "90s" or "3h", or a number of seconds`, v)
}
