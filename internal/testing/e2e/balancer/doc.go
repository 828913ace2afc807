// Package balancer tests, with real packets, which endpoint a connection gets,
// which source address that endpoint sees, and the checks for databases.
package balancer
