// Package soak runs a seeded storm of edits, bad files, kills and restarts
// under steady traffic. "make soak" runs a long one.
package soak
