// Package fleet tests the way from etcd through nginx to the nodes, with the files of
// examples/fleet. BenchmarkFleet measures it.
package fleet
