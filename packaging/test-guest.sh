#!/bin/bash
# Takes the package through its whole life under real systemd, in a qemu guest that has no
# network. It needs Debian on x86_64, and root. The steps are in guest/run.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin

if ! type -P mmdebstrap qemu-system-x86_64 mkfs.ext4 systemctl rpmbuild >/dev/null; then
	echo "Programs are missing: run 'apt-get install mmdebstrap qemu-system-x86 e2fsprogs systemd rpm'" >&2
	exit 1
fi
image=$(packaging/guest/build-image.sh)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/test"
cp packaging/guest/{run,host,life,firewalld}.sh "$work/test"
CGO_ENABLED=0 go build -trimpath -o "$work/test/peer" ./packaging/guest/peer
for release in 1 2; do
	mv "$(ARCH=x86_64 RELEASE=$release DIST=$work packaging/build-rpm.sh)" "$work/test/release-$release.rpm"
done
tar -cf "$work/test.tar" -C "$work/test" .

# boot SECONDS QEMU-OPTION...
boot() {
	timeout --foreground "$1" qemu-system-x86_64 -m 1536 -nic none -display none -monitor none \
		-kernel "$image/vmlinuz" -append 'root=/dev/nvme0n1 rw console=ttyS0 loglevel=6' "${@:2}" </dev/null
}

# Inside another virtual machine, /dev/kvm may open and still run nothing.
accel=tcg
boot 3 -accel kvm -serial "file:$work/console" 2>/dev/null || true
if grep -qs 'Linux version' "$work/console"; then
	accel=kvm
fi

echo "Booting the guest with $accel."
boot 1800 -accel $accel -snapshot -serial "file:$work/console" -serial stdio \
	-drive "file=$image/root.ext4,format=raw,if=none,id=root" -device nvme,drive=root,serial=root \
	-drive "file=$work/test.tar,format=raw,if=virtio" | tee "$work/output" || true

if ! grep -q '^PASS' "$work/output"; then
	echo "The test failed. The end of the guest's console:" >&2
	grep -av 'Job guest-test' "$work/console" | tail -n 20 >&2
	exit 1
fi
