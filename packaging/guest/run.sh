#!/bin/bash
# Runs inside the guest at each boot, and the guest reboots when it returns. The first boot has
# iptables-nft, as CentOS 8 and later do, and the second iptables-legacy, as CentOS 7 does.
set -eEuo pipefail
# shellcheck source-path=SCRIPTDIR
{ . ./host.sh; . ./life.sh; . ./firewalld.sh; }

if [[ ! -e /usr/bin/stillproxy ]]; then
	echo "$(systemctl --version | sed -n 1p), Linux $(uname -r), $(iptables --version)"
	make_network
	install_and_start
	serve_a_packet
	reload_well_and_badly
	use_each_capability
	export_on_a_timer
	upgrade
	trip_the_watchdog
	beside_firewalld nftables
	prepare_reboot
else
	after_reboot
	lose_the_modules
	fail_the_first_sync
	beside_firewalld iptables
	erase
	echo PASS
	poweroff --force
fi
