// Package standalone tests maintenance, and services without Kubernetes: those
// with no cluster IP, and endpoints that are host names.
package standalone
