// Package doctor holds the tests of the doctor, status and nodes commands, on
// real kernels and with real connections.
package doctor
