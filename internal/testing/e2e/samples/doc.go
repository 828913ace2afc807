// Package samples tests the rules that log samples of connections, and the events that are made of them.
package samples
