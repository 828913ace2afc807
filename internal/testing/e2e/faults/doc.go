// Package faults tests, with traffic running, that the daemon outlives kills,
// other programs' changes and failing tools.
package faults
