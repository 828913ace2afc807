#!/bin/sh
# A systemd generator, run at each boot and daemon-reload: it adapts stillproxy to
# CentOS 7's kernel. It goes by the running kernel, which an update may replace.
set -eu
units=$1

read -r release </proc/sys/kernel/osrelease
case $release in
3.*) ;;
*) exit 0 ;;
esac

# Before Linux 3.18, a directory cannot be removed while it is a mount point in any
# mount namespace. A unit with one of its own would pin the mounts of each container
# that ran when it started. Each option below gives a unit such a namespace.
for unit in stillproxy stillproxy-export stillproxy-publish stillproxy-pull; do
	mkdir -p "$units/$unit.service.d"
	cat >"$units/$unit.service.d/00-no-mount-namespace.conf" <<-END
		# On this kernel, a mount namespace would keep containers from being removed.
		[Service]
		ProtectSystem=no
		ProtectHome=no
		PrivateTmp=no
		PrivateDevices=no
		ReadOnlyDirectories=
		ReadWriteDirectories=
	END
done

# Before CentOS 7.3, br_netfilter is part of the bridge module. modules-load.d cannot
# say that a module is optional, so systemd-modules-load would fail.
if ! grep -qs /br_netfilter.ko "/lib/modules/$release/modules.dep" "/lib/modules/$release/modules.builtin"; then
	mkdir -p /run/modprobe.d
	echo 'alias br_netfilter bridge' >/run/modprobe.d/stillproxy-bridge.conf
	# SELinux lets modprobe read that label. Without SELinux this fails.
	chcon -R --reference=/etc/modprobe.d /run/modprobe.d 2>/dev/null || :
fi
