// Package explain tests the diff and explain commands against real kernels and
// real packets. It holds only tests.
package explain
