// Package history tests that a valid but wrong change is seen, recorded and undone.
package history
