// Package routed tests, with real packets, nodes that draw traffic by BGP.
package routed
