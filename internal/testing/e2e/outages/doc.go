// Package outages tests what status says while real connections fail.
package outages
