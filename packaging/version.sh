#!/bin/sh
# Prints the version of this source tree.
set -eu
sed -n 's/^var Version = "\(.*\)"$/\1/p' "$(dirname "$0")/../internal/version/version.go" | grep .
