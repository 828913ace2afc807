#!/bin/bash
# build-image.sh 11|12|13 builds a guest of that Debian release, in which the package is tested under real
# systemd, and prints the directory that holds its kernel and disk. The result is kept until this script changes.
set -euo pipefail

packages=(
	systemd systemd-sysv udev dbus kmod linux-image-cloud-amd64
	rpm dnf passwd iptables nftables firewalld iproute2 procps curl etcd-server etcd-client
)

case ${1:-} in
11) release=bullseye packages+=(usrmerge) ;; # /lib must be /usr/lib, as on CentOS
12) release=bookworm ;;
13) release=trixie ;;
*) echo "There is no guest '${1:-}': use 11, 12 or 13" >&2; exit 2 ;;
esac

cache=${XDG_CACHE_HOME:-$HOME/.cache}/stillproxy
image=$cache/debian-$1-$(sha256sum <"$0" | cut -c1-12)
if [[ -d $image ]]; then
	echo "$image"
	exit
fi

# Every guest comes from the mirror that the host uses for its own release.
own=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016 # apt fills in the field
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Release: $own" | sed -n 1p)
if [[ -z $mirror ]]; then
	echo "apt knows no Debian mirror for '$own': run this on Debian, after 'apt-get update'" >&2
	exit 1
fi

echo "Building the guest image in $image; this takes a few minutes, once." >&2
mkdir -p "$cache"
work=$(mktemp -d "$cache/building.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
# The kernel boots from an NVMe disk without an initrd, so none is made.
INITRD=No mmdebstrap --quiet --variant=apt --include="${packages[*]}" --dpkgopt=force-unsafe-io \
	--keyring=/usr/share/keyrings/debian-archive-keyring.gpg "$release" "$root" "$mirror" >&2

echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
systemctl --quiet --root="$root" disable firewalld.service etcd.service
systemctl --quiet --root="$root" mask getty.target timers.target

# The test arrives as a tar archive on the second disk, and talks over the second serial port.
cat >"$root/etc/systemd/system/guest-test.service" <<'UNIT'
[Unit]
After=multi-user.target

[Service]
Type=oneshot
ExecStart=/bin/sh -c 'mkdir -p /test && tar -xf /dev/vda -C /test && cd /test && ./run.sh >/dev/ttyS1 2>&1'
ExecStopPost=/bin/systemctl --no-block reboot

[Install]
WantedBy=graphical.target
UNIT
systemctl --quiet --root="$root" enable guest-test.service

mkdir "$work/image"
mv "$root"/boot/vmlinuz-* "$work/image/vmlinuz"
mkfs.ext4 -q -d "$root" "$work/image/root.ext4" 2G >&2
mv -T "$work/image" "$image"
echo "$image"
