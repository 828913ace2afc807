#!/bin/bash
# Runs inside the guest at each boot, and the guest reboots when it returns. The first boot has
# iptables-nft, as CentOS 8 and later do, the second iptables-legacy, as CentOS 7 does, and the third neither.
set -eEuo pipefail
# shellcheck source-path=SCRIPTDIR
{ . ./host.sh; . ./life.sh; . ./kernel.sh; . ./firewalld.sh; }

echo >>boots
case $(wc -l <boots) in
1)
	echo "$(systemctl --version | sed -n 1p), Linux $(uname -r), $(iptables --version)"
	make_network
	install_and_start
	serve_a_packet
	reload_well_and_badly
	use_each_capability
	export_on_a_timer
	publish_and_pull
	upgrade
	trip_the_watchdog
	add_features
	change_the_mode
	load_with_nft
	trace_a_connection nftables
	trace_a_connection iptables
	kill_a_trace
	beside_firewalld nftables
	prepare_reboot
	;;
2)
	after_reboot
	lose_the_modules
	fail_the_first_sync
	lack_a_module
	beside_firewalld iptables
	erase
	prepare_nftables_alone
	;;
*)
	nftables_alone
	erase
	echo PASS
	poweroff --force
	;;
esac
