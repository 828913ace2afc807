// Package reloads tests what a running daemon does as its files change or break, and as its
// state directory fails: the real binary on both iptables back ends, under steady traffic.
package reloads
