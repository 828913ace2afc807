// Package front tests, with real packets, two nodes in front of servers on
// a LAN of their own.
package front
