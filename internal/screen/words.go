package screen

import (
	"fmt"
	"strings"
	"time"
)

// Count gives "1 service" or "2 services".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Texts gives each item as fmt prints it.
func Texts[T any](items []T) (texts []string) {
	for _, item := range items {
		texts = append(texts, fmt.Sprint(item))
	}
	return texts
}

// Some lists the first few items, and says how many more there are.
func Some[T any](items []T, shown int) string {
	words := Texts(items[:min(len(items), shown)])
	if len(items) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(words, ", "), len(items)-shown)
	}
	return strings.Join(words, ", ")
}

// Ago gives the time since then in its two largest units, such as "3h5m ago".
func Ago(then time.Time) string {
	const day = 24 * time.Hour
	age := max(time.Since(then), 0)
	switch {
	case then.IsZero():
		return "-"
	case age < time.Hour:
		return age.Truncate(time.Second).String() + " ago"
	case age < day:
		return fmt.Sprintf("%dh%dm ago", age/time.Hour, age%time.Hour/time.Minute)
	}
	return fmt.Sprintf("%dd%dh ago", age/day, age%day/time.Hour)
}
