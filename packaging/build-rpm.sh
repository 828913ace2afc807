#!/bin/bash
# Builds the package, and prints its path. The environment may set:
#
#   ARCH     x86_64 (default) or aarch64
#   VERSION  default: what version.sh prints
#   RELEASE  default: 1
#   DIST     where the package goes; default: dist
set -euo pipefail
cd "$(dirname "$0")/.."

arch=${ARCH:-x86_64}
version=${VERSION:-$(packaging/version.sh)}
release=${RELEASE:-1}
dist=${DIST:-dist}

case $arch in
x86_64) goarch=amd64 ;;
aarch64) goarch=arm64 ;;
*) echo "ARCH is '$arch': use x86_64 or aarch64" >&2; exit 2 ;;
esac
if ! command -v rpmbuild >/dev/null; then
	echo "rpmbuild is missing: run 'yum install rpm-build' or 'apt-get install rpm'" >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
sources=$work/sources
mkdir -p "$sources"/{man,doc/examples,licenses}
find packaging -maxdepth 1 -type f -exec cp -t "$sources" {} +

export CGO_ENABLED=0
build() { go build -trimpath -tags grpcnotrace -ldflags "-s -w -X stillproxy/internal/version.Version=$version" -o "$1" .; }
GOOS=linux GOARCH=$goarch build "$sources/stillproxy"

# The commands describe themselves, which takes a binary that runs here.
native=$sources/stillproxy
if [[ $(go env GOHOSTOS)/$(go env GOHOSTARCH) != linux/$goarch ]]; then
	native=$work/native
	build "$native"
fi
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH
"$native" completion bash >"$sources/completion.bash"
"$native" manual "$sources/man"
cp packaging/stillproxy.toml.5 "$sources/man"
gzip -9n "$sources"/man/*

find . -maxdepth 1 \( -name README.md -o -name CHANGELOG.md -o -name docs \) -exec cp -rt "$sources/doc" {} +
find examples -mindepth 1 -maxdepth 1 ! -name demo ! -name '*.go' -exec cp -rt "$sources/doc/examples" {} +

# Every module that is linked in, and Go's own library, brings its licence texts.
{
	echo "go $(go env GOROOT)"
	GOOS=linux GOARCH=$goarch go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' . | sort -u
} | while read -r module directory; do
	mkdir -p "$sources/licenses/$module"
	find "$directory/" -maxdepth 1 -type f -iregex '.*/\(licen[cs]e\|copying\|notice\|patents\)[^/]*' ! -name '*.go' \
		-exec cp -t "$sources/licenses/$module" {} +
	# Distributions move Go's own text out of GOROOT; it is the same as that of golang.org/x/sys.
	if [[ $module != go && -z $(ls "$sources/licenses/$module") ]]; then
		echo "module $module has no licence text in $directory" >&2
		exit 1
	fi
done

# The history is in git, so the change log names only this build.
{
	cat packaging/stillproxy.spec
	printf '\n%%changelog\n* %s stillproxy - %s\n- Built from source.\n' \
		"$(LC_ALL=C date -u -d "@$SOURCE_DATE_EPOCH" '+%a %b %d %Y')" "$version-$release"
} >"$work/stillproxy.spec"

rpmbuild -bb --target "$arch-linux" --define "_topdir $work" --define "_sourcedir $sources" --define "_rpmdir $work/out" \
	--define "still_version $version" --define "still_release $release" --define "_buildhost localhost" \
	"$work/stillproxy.spec" >"$work/log" 2>&1 || { cat "$work/log" >&2; exit 1; }

package=stillproxy-$version-$release.$arch.rpm
mkdir -p "$dist"
mv "$work/out/$arch/$package" "$dist/"
echo "$dist/$package"
