#!/bin/bash
# Takes the package through its whole life under real systemd, in a qemu guest of
# each Debian release in GUESTS. The guests have no network.
# It needs Debian on x86_64, and root. The steps are in guest/run.sh.
#
#   guest  Linux  nft    iptables  systemd  firewalld
#   11     5.10   0.9.8  1.8.7     247      0.9.3
#   12     6.1    1.0.6  1.8.9     252      1.3.3
#   13     6.12   1.1.3  1.8.11    257      2.3
#
# Under emulation a guest takes 10 to 12 minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
guests=${GUESTS:-11 12 13}

if ! type -P mmdebstrap qemu-system-x86_64 mkfs.ext4 systemctl rpmbuild >/dev/null; then
	echo "Programs are missing: run 'apt-get install mmdebstrap qemu-system-x86 e2fsprogs systemd rpm'" >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/test"
cp packaging/guest/{{run,host,life,kernel,firewalld}.sh,features.toml} "$work/test"
CGO_ENABLED=0 go build -trimpath -o "$work/test/peer" ./packaging/guest/peer
for release in 1 2; do
	package=$(ARCH=x86_64 RELEASE=$release DIST=$work packaging/build-rpm.sh)
	mv "$package" "$work/test/release-$release.rpm"
done
rpmbuild --quiet -bb --define "_topdir $work" --define "_rpmdir $work/test" --define "_rpmfilename base.rpm" packaging/guest/base.spec
tar -cf "$work/test.tar" -C "$work/test" .

# boot SECONDS QEMU-OPTION...
boot() {
	timeout --foreground "$1" qemu-system-x86_64 -m 1536 -nodefaults -nic none -display none \
		-kernel "$image/vmlinuz" -append 'root=/dev/nvme0n1 rw console=ttyS0 loglevel=6 systemd.show_status=0 mitigations=off cryptomgr.notests modules_load=virtio_pci,virtio_blk' "${@:2}" </dev/null
}

for guest in $guests; do
	image=$(packaging/guest/build-image.sh "$guest")
	# Inside another virtual machine, /dev/kvm may open and still run nothing.
	accel=tcg
	: >"$work/console"
	boot 3 -accel kvm -serial "file:$work/console" 2>/dev/null || true
	if grep -q 'Linux version' "$work/console"; then
		accel=kvm
	fi

	echo "Booting Debian $guest with $accel."
	SECONDS=0
	boot 1800 -accel $accel -snapshot -serial "file:$work/console" -serial stdio \
		-drive "file=$image/root.ext4,format=raw,if=none,id=root" -device nvme,drive=root,serial=root \
		-drive "file=$work/test.tar,format=raw,if=virtio" | tee "$work/output" || true

	if ! grep -q '^PASS' "$work/output"; then
		echo "The test failed in Debian $guest. The end of the guest's console:" >&2
		tail -n 20 "$work/console" >&2
		exit 1
	fi
	echo "Debian $guest passed in $SECONDS s."
done
