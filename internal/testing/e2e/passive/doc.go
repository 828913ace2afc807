// Package passive tests, with real packets, that endpoints at which connections
// fail are taken out, and that no others are.
package passive
