// Package masters tests health checks, built-in DNS and the nodes command
// through the real daemon, and holds their benchmarks.
package masters
