// Package fleet tests the way from etcd to the nodes, through the built-in server and
// through nginx, with the files of examples/fleet. BenchmarkFleet measures it.
package fleet
