// Package floating tests the announcing of floating addresses with real
// packets, and measures fail-over beside keepalived.
package floating
