package tomlvalue

import "regexp"

var (
	// A last label begins with a letter, as every top-level domain does.
	hostName = regexp.MustCompile(`^([\w-]+\.)*[A-Za-z][\w-]*\.?$`)
	// Such as 10.0.0.l or 10.0.0.x.
	nearAddress = regexp.MustCompile(`^\d+\.\d+(\.[^.]*){0,2}\.?$|^[\d.]+\.\w$`)
)

// IsHostName reports whether text is meant as a host name, and is no mistyped IP address.
func IsHostName(text string) bool {
	return hostName.MatchString(text) && !nearAddress.MatchString(text)
}
