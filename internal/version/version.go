// Package version holds the release that this binary was built from.
package version

// Version is the one place that names the release: packaging/version.sh reads this line for the RPM.
// It must start with a digit and have no hyphen, as RPM needs. "make VERSION=..." overrides it.
var Version = "0.3.0"
