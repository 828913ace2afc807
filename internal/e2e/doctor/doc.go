// Package doctor holds the tests of the doctor and status commands, on real
// kernels and with real connections.
package doctor
