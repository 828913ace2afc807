#!/bin/sh
# Installs the programs that are missing for "demo" or "test", through dnf, yum or apt.
set -eu
PATH=$PATH:/usr/sbin:/sbin:/usr/lib/cni:/usr/libexec/cni

# A line holds a program, its package for apt, and its package for dnf and yum.
demo='
iptables-restore iptables        iptables
ip               iproute2        iproute'
test="$demo
gcc              gcc             gcc
git              git             git
conntrack        conntrack       conntrack-tools
nft              nftables        nftables
ptp              containernetworking-plugins containernetworking-plugins
unshare          util-linux      util-linux
mount            mount           util-linux
etcd             etcd-server     etcd
etcdctl          etcd-client     etcd
dig              dnsutils        bind-utils
dnsmasq          dnsmasq-base    dnsmasq
ping             iputils-ping    iputils
ss               iproute2        iproute
setpriv          util-linux      util-linux
curl             curl            curl
nginx            nginx           nginx
bird             bird2           bird
conntrackd       conntrackd      conntrack-tools
redis-server     redis-server    redis
vsftpd           vsftpd          vsftpd
ansible-playbook ansible-core    ansible-core
promtool         prometheus      golang-github-prometheus
openssl          openssl         openssl
useradd          passwd          shadow-utils
rpmbuild         rpm             rpm-build
rpmlint          rpmlint         rpmlint
cpio             cpio            cpio
systemd-analyze  systemd         systemd
modprobe         kmod            kmod
strace           strace          strace
sysctl           procps          procps-ng
man              man-db          man-db
groff            groff-base      groff-base"

case ${1:-} in
demo) wanted=$demo ;;
test) wanted=$test ;;
*) echo "usage: $0 demo|test" >&2; exit 2 ;;
esac

have() { command -v "$1" >/dev/null; }

# missing COLUMN prints that column for each program that is not there.
missing() {
	echo "$wanted" | while read -r line; do
		[ -z "$line" ] || have "${line%% *}" || echo "$line"
	done | awk -v column="$1" '!seen[$column]++ { printf "%s%s", gap, $column; gap = " " }'
}

[ -n "$(missing 1)" ] || exit 0

if [ "$(id -u)" -ne 0 ]; then
	echo "Missing: $(missing 1). Run this as root to have them installed." >&2
	exit 1
fi

if have apt-get; then
	echo "Installing with apt: $(missing 2)"
	export DEBIAN_FRONTEND=noninteractive
	apt-get -qq update
	apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends $(missing 2) >/dev/null
elif installer=$(command -v dnf || command -v yum); then
	echo "Installing with ${installer##*/}: $(missing 3)"
	# One at a time, since not every release carries every package.
	for package in $(missing 3); do
		"$installer" -q -y install "$package" || true
	done
fi

if [ -n "$(missing 1)" ]; then
	echo "Still missing: $(missing 1)." >&2
	# Outside CI, a test that lacks its program is skipped.
	[ "$1" = test ] && [ -z "${CI:-}" ]
fi
