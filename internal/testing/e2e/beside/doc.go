// Package beside tests the checks of doctor that the daemon runs beside its loop. No test sends traffic first.
package beside
