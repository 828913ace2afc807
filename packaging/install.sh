#!/bin/sh
# What "make install" runs: installs bin/stillproxy and its files under $DESTDIR$PREFIX.
set -eu
cd "$(dirname "$0")/.."
umask 022

prefix=${PREFIX:-/usr/local}
prefix=${prefix%/}
destdir=${DESTDIR:-}
case $prefix in
*[!A-Za-z0-9/._+-]* | [!/]*)
	echo "PREFIX is '$prefix': the units need an absolute path of letters, digits and /._+-" >&2
	exit 2
	;;
esac
if [ ! -x bin/stillproxy ]; then
	echo "bin/stillproxy is missing: run 'make' first, with go on PATH" >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

put() { install -D -m "$1" "$2" "$destdir$3"; }
# put_text also points the file at what is installed here.
put_text() {
	sed -E "s#/usr/(bin|libexec|share/doc)/stillproxy#$prefix/\\1/stillproxy#g" "$2" >"$work/text"
	put "$1" "$work/text" "$3"
}
# put_etc leaves a file that is there as it is.
put_etc() { [ -e "$destdir/etc/$3" ] || put_text "$1" "$2" "/etc/$3"; }

put 755 bin/stillproxy "$prefix/bin/stillproxy"
for file in packaging/stillproxy*; do
	name=${file##*/}
	case $name in
	*.service | *.timer | *.socket | *.path) put_text 644 "$file" "$prefix/lib/systemd/system/$name" ;;
	*.[1-8]) put_text 644 "$file" "$prefix/share/man/man${name##*.}/$name" ;;
	*.*) ;;
	*) put_text 755 "$file" "$prefix/libexec/stillproxy/$name" ;;
	esac
done
put 644 packaging/alerts.yml "$prefix/share/stillproxy/alerts.yml"
put 644 packaging/dashboard.json "$prefix/share/stillproxy/dashboard.json"
bin/stillproxy manual "$destdir$prefix/share/man/man8"
bin/stillproxy completion bash >"$work/completion"
put 644 "$work/completion" "$prefix/share/bash-completion/completions/stillproxy"
find README.md CHANGELOG.md docs examples -type f ! -path 'examples/demo/*' ! -name '*.go' | while read -r file; do
	put 644 "$file" "$prefix/share/doc/stillproxy/$file"
done

if [ -z "$destdir" ] && [ ! -w /etc ]; then
	echo "Installed in $prefix. /etc cannot be written, so it has no settings: name a file with --config."
	exit
fi
put_etc 644 packaging/stillproxy.toml stillproxy/stillproxy.toml
put_etc 600 packaging/stillproxy.sysconfig sysconfig/stillproxy
mkdir -p "$destdir/etc/stillproxy/services.d"
# Their readers look in /usr/lib and /etc, and nowhere else on older systems.
system=/etc
[ "$prefix" != /usr ] || system=/usr/lib
for pair in modules-load.conf:modules-load.d/stillproxy.conf modprobe.conf:modprobe.d/stillproxy.conf \
	firewalld-service.xml:firewalld/services/stillproxy.xml firewalld-publish.xml:firewalld/services/stillproxy-publish.xml; do
	if [ "$system" = /etc ]; then
		put_etc 644 "packaging/${pair%:*}" "${pair#*:}"
	else
		put 644 "packaging/${pair%:*}" "$system/${pair#*:}"
	fi
done
generators=/etc
case $prefix in /usr | /usr/local) generators=$prefix/lib ;; esac
put 755 packaging/generator.sh "$generators/systemd/system-generators/stillproxy-generator"
# Made by the publisher, it would get an SELinux label that no web server may read.
mkdir -p "$destdir/var/www/stillproxy"
[ -n "$destdir" ] || restorecon -R /var/www/stillproxy 2>/dev/null || :
echo "Installed in $destdir$prefix. Next: edit /etc/stillproxy/stillproxy.toml, then run"
echo "  systemctl daemon-reload && systemctl enable --now $prefix/lib/systemd/system/stillproxy.service"
