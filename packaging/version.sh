#!/bin/sh
# Prints the version of this source tree. It starts with a digit and has no hyphen, as RPM needs.
#
#   at tag v1.2.0       1.2.0
#   at tag v1.2.0-rc1   1.2.0~rc1
#   5 commits later     1.2.0+5.g1a2b3c4
#   with no tag         0.0.0+37.g1a2b3c4
#   outside git         0.0.0
set -eu
cd "$(dirname "$0")/.."

if [ ! -e .git ] || ! commit=$(git rev-parse --short=7 HEAD); then
	echo 0.0.0
	exit
fi

if tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' --match '[0-9]*' 2>/dev/null); then
	version=$(printf %s "${tag#v}" | tr - '~' | tr -c '0-9A-Za-z.+~' .)
	commits=$(git rev-list --count "$tag..HEAD")
else
	version=0.0.0
	commits=$(git rev-list --count HEAD)
fi

if [ "$commits" -eq 0 ]; then
	echo "$version"
else
	echo "$version+$commits.g$commit"
fi
