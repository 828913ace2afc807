package screen

import (
	"fmt"
	"strings"
)

// Count gives "1 service" or "2 services".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Some lists the first few items, and says how many more there are.
func Some[T any](items []T, shown int) string {
	var words []string
	for _, item := range items[:min(len(items), shown)] {
		words = append(words, fmt.Sprint(item))
	}
	if len(items) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(words, ", "), len(items)-shown)
	}
	return strings.Join(words, ", ")
}
