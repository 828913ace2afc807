// Package version holds the release that this binary was built from.
package version

// Version is set by the linker; a plain "go build" leaves the default.
var Version = "0.0.0+dev"
