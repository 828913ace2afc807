#!/bin/bash
# Makes an authority, one certificate for the masters and one for the nodes, in the
# directory "certificates". An authority that is already there is kept.
#
#   ./make-certificates.sh MASTER...      each by the name or address in the inventory
set -euo pipefail
(($# > 0)) || { echo "usage: $0 MASTER..." >&2; exit 2; }
umask 077
mkdir -p certificates
cd certificates

names=
for master; do
	if [[ $master =~ ^[0-9.]+$|: ]]; then names+=,IP:$master; else names+=,DNS:$master; fi
done

# issue NAME EXTENSIONS SIGNING-OPTION...
issue() {
	openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"
	openssl req -new -key "$1.key" -subj "/CN=stillproxy $1" |
		openssl x509 -req -sha256 -days 3650 -extfile <(printf '%b\n' "$2") -out "$1.crt" "${@:3}"
}

by_authority=(-CA ca.crt -CAkey ca.key -CAcreateserial)
[[ -e ca.crt ]] || issue ca 'basicConstraints=critical,CA:true\nkeyUsage=keyCertSign' -signkey ca.key
issue master "extendedKeyUsage=serverAuth\nsubjectAltName=${names#,}" "${by_authority[@]}"
issue node 'extendedKeyUsage=clientAuth' "${by_authority[@]}"
