# shellcheck shell=bash
# The life of an install, step by step.

settings=/etc/stillproxy/stillproxy.toml
sources=/etc/stillproxy/services.d

# service NAME NUMBER ENDPOINT prints a service at 172.21.1.NUMBER:80.
service() {
	printf '[services.%s]\ncluster_ip = "172.21.1.%s"\nendpoints = ["%s"]\n' "$@"
	printf 'ports = [{ port = 80, target_port = 8080, node_port = %s }]\n' $((30080 + $2))
}

install_and_start() {
	step "Install and start: nothing changes while there is nothing to serve"
	rpm --install base.rpm
	packages install ./release-1.rpm
	expect '^stillproxy-[0-9].*-1\.x86_64$' rpm --query stillproxy
	expect '^disabled$' systemctl is-enabled stillproxy-export.timer
	systemctl --quiet enable --now stillproxy
	expect 'Status: .*0 services' systemctl status stillproxy
	expect '^full$' unit ProtectSystem
	expect '^stillproxy-' rpm --query --file /var/www/stillproxy
	expect '^0$' traces
	expect '= 0$' sysctl net.ipv4.ip_forward
}

serve_a_packet() {
	step "Serve a packet"
	# With watch off, what follows is the work of "systemctl reload" alone.
	printf 'service_cidr = "172.21.0.0/16"\nwatch = false\n' >>$settings
	service web 1 172.20.10.66 >$sources/web.toml
	service steady 2 172.20.10.67 >$sources/steady.toml
	service lan 3 10.62.66.1 >$sources/lan.toml
	systemctl reload stillproxy
	expect '^pod1$' from node 172.21.1.1:80
	expect '^pod1$' from pod2 172.21.1.1:80
	expect '^pod1$' from pod1 172.21.1.1:80
	expect '^pod1$' from outside 10.62.66.223:30081
	expect '^200$' http_from outside 10.62.66.223:10256/healthz
	expect 'dev docker0' ip route show 172.21.0.0/16
	expect '= 131072$' sysctl net.netfilter.nf_conntrack_max
	expect '= 3600$' sysctl net.netfilter.nf_conntrack_tcp_timeout_close_wait
	(($(</sys/module/nf_conntrack/parameters/hashsize) >= 32768))
	modprobe xt_recent
	expect '^2000$' cat /sys/module/xt_recent/parameters/ip_list_tot
	expect 'Status: .*3 services.*revision' systemctl status stillproxy
}

reload_well_and_badly() {
	step "A good reload, and a bad one"
	start_traffic
	service web 1 172.20.10.67 >$sources/web.toml
	expect '^0$' exit_status systemctl reload stillproxy
	expect '^pod2$' from node 172.21.1.1:80

	sed -i s/cluster_ip/clusterIP/ $sources/web.toml
	expect '^1$' exit_status systemctl reload stillproxy
	expect '^active$' unit ActiveState
	expect '^pod2$' from node 172.21.1.1:80
	expect 'Status: .*web.toml:2' systemctl status stillproxy
	await 'web.toml:2' journalctl -o cat -p err STILLPROXY_FILE=$sources/web.toml
	expect 'default/web: added' journalctl -o cat STILLPROXY_SERVICE=default/web

	service web 1 172.20.10.66 >$sources/web.toml
	systemctl kill --kill-who=main --signal=HUP stillproxy
	await '^pod1$' from node 172.21.1.1:80
	await '^active$' unit ActiveState
	stop_traffic
}

use_each_capability() {
	step "Inside the unit's limits: another user's private file, and a port below 1024"
	local file=$sources/front.toml
	service front 4 172.20.10.66 >$file
	printf 'external_traffic_policy = "Local"\nhealth_check_node_port = 999\n' >>$file
	chown nobody $file
	chmod 600 $file
	exec 3>>$file
	expect 'front.toml.*writing' stillproxy reload
	exec 3>&-
	systemctl reload stillproxy
	expect '^pod1$' from outside 10.62.66.223:30084
	expect '^200$' http_from outside 10.62.66.223:999
	expect 'CapEff:.*0000000010003404$' cat "/proc/$(unit MainPID)/status"
}

export_on_a_timer() {
	step "The export timer follows etcd"
	systemctl start etcd
	echo 'ETCDCTL_ENDPOINTS=http://127.0.0.1:2379' >>/etc/sysconfig/stillproxy
	systemctl start stillproxy-export.timer
	await export.json ls $sources
	service kept-in-etcd 5 172.20.10.67 | ETCDCTL_API=3 etcdctl put /stillproxy/one.toml >/dev/null
	await '5 services' stillproxy reload
	expect '^pod2$' from node 172.21.1.5:80
	systemctl stop stillproxy-export.timer stillproxy-export.service etcd
	rm $sources/export.json
	systemctl reload stillproxy
}

publish_and_pull() {
	step "A service goes from etcd through the publisher and the puller, which can write only its own directory"
	local pulled=/var/lib/stillproxy-pull/services.toml puller
	echo 'STILLPROXY_PUBLISH_LISTEN=127.0.0.1:8008' >>/etc/sysconfig/stillproxy
	echo 'STILLPROXY_PULL_URLS=http://127.0.0.1:8008/services.toml' >>/etc/sysconfig/stillproxy
	systemctl start etcd stillproxy-publish stillproxy-pull
	await kept-in-etcd cat $pulled
	echo "sources = ['services.d', '$pulled']" >>$settings
	systemctl reload stillproxy
	expect '^pod2$' from node 172.21.1.5:80
	service kept-in-etcd 5 172.20.10.66 | ETCDCTL_API=3 etcdctl put /stillproxy/one.toml >/dev/null
	await 172.20.10.66 cat $pulled
	systemctl reload stillproxy
	expect '^pod1$' from node 172.21.1.5:80

	puller=$(systemctl show --value -p MainPID stillproxy-pull)
	expect '^stillproxy-pull$' stat --format=%U "/proc/$puller"
	expect 'CapBnd:.0*$' cat "/proc/$puller/status"
	expect '^/var/lib/stillproxy-pull$' writable_by stillproxy-pull "$puller" /var/lib/stillproxy{,-pull} /tmp /var/tmp /run/lock /dev/shm /dev/mqueue $sources
	systemctl stop stillproxy-pull stillproxy-publish etcd
	expect '^success$' systemctl show --value -p Result stillproxy-pull
	expect '^success$' systemctl show --value -p Result stillproxy-publish
	sed -i /^sources/d $settings
	systemctl reload stillproxy
}

# writable_by USER PID DIRECTORY... prints those that the user can write to, among the mounts of that process.
writable_by() {
	nsenter --target "$2" --mount --setuid "$(id -u "$1")" --setgid "$(id -g "$1")" \
		find "${@:3}" -maxdepth 0 -writable | xargs
}

upgrade() {
	step "Stop, restart and upgrade: edits stay, and no connection is dropped"
	start_traffic
	systemctl stop stillproxy
	expect '^success$' unit Result
	expect '^pod1$' from node 172.21.1.1:80
	systemctl start stillproxy
	systemctl restart stillproxy
	local before
	before=$(unit MainPID)
	packages upgrade ./release-2.rpm
	expect '^stillproxy-[0-9].*-2\.x86_64$' rpm --query stillproxy
	[[ $(unit MainPID) != "$before" ]]
	expect '^/usr/bin/stillproxy$' readlink "/proc/$(unit MainPID)/exe"
	expect '^watch = false' cat $settings
	expect '^enabled$' systemctl is-enabled stillproxy
	expect 'Status: .*4 services' systemctl status stillproxy
	stop_traffic
}

trip_the_watchdog() {
	step "The watchdog spares a long sync, and restarts a frozen daemon"
	mkdir /run/systemd/system/stillproxy.service.d
	printf '[Service]\nWatchdogSec=8\n' >/run/systemd/system/stillproxy.service.d/short.conf
	systemctl daemon-reload
	replace_restore '[ ! -e /run/slow ] || { rm /run/slow; sleep 14; }'
	systemctl restart stillproxy
	start_traffic
	touch /run/slow
	service web 1 172.20.10.67 >$sources/web.toml
	systemctl reload stillproxy
	[[ ! -e /run/slow ]]
	expect '^0$' unit NRestarts
	rm /usr/local/sbin/iptables-restore

	kill -STOP "$(unit MainPID)"
	await "Failed with result 'watchdog'" journalctl -o cat -u stillproxy
	await '^running$' unit SubState
	expect '^1$' unit NRestarts
	stop_traffic
	rm -r /run/systemd/system/stillproxy.service.d
	systemctl daemon-reload
	systemctl restart stillproxy
}

# replace_restore LINE puts a line of shell before the real iptables-restore.
replace_restore() {
	printf '#!/bin/sh\n%s\nexec /usr/sbin/iptables-restore "$@"\n' "$1" >/usr/local/sbin/iptables-restore
	chmod +x /usr/local/sbin/iptables-restore
}

prepare_reboot() {
	step "Reboot, into iptables-legacy and with a typo in a file"
	update-alternatives --quiet --set iptables /usr/sbin/iptables-legacy
	update-alternatives --quiet --set ip6tables /usr/sbin/ip6tables-legacy
	sed -i s/cluster_ip/clusterIP/ $sources/web.toml
}

after_reboot() {
	expect legacy iptables --version
	expect 'Status: .*9 services.*web.toml:2' systemctl status stillproxy
	expect '^0$' unit NRestarts
	# As with Docker, the bridge comes after the daemon.
	make_network
	await 'dev docker0' ip route show 172.21.0.0/16
	await '^pod2$' from pod1 172.21.1.1:80
	await '^pod2$' from pod2 172.21.1.1:80
	expect '= 131072$' sysctl net.netfilter.nf_conntrack_max
	sed -i s/clusterIP/cluster_ip/ $sources/web.toml
	systemctl reload stillproxy
}

lose_the_modules() {
	step "As firewalld before 1.0 does when it stops, unload the iptables modules"
	local daemon
	daemon=$(unit MainPID)
	kill -STOP "$daemon"
	iptables -t nat -F
	iptables -F
	# A table with a chain in it keeps its module in use.
	iptables -t nat -X
	iptables -X
	iptables -t mangle -F
	iptables -t mangle -X
	rmmod iptable_nat iptable_mangle iptable_filter ip_tables
	kill -CONT "$daemon"
	await '^pod2$' from node 172.21.1.2:80
	expect "^$daemon$" unit MainPID
}

fail_the_first_sync() {
	step "While the first sync fails the unit is not ready, and says why"
	systemctl stop stillproxy
	service web 1 172.20.10.66 >$sources/web.toml
	replace_restore '[ ! -e /run/broken ] || { echo "out of order" >&2; exit 1; }'
	touch /run/broken
	systemctl --no-block start stillproxy
	await 'out of order' unit StatusText
	expect '^activating$' unit ActiveState
	expect '^503$' http_from outside 10.62.66.223:10256/healthz
	expect '^pod2$' from node 172.21.1.1:80
	rm /run/broken
	await '^active$' unit ActiveState
	expect '^pod1$' from node 172.21.1.1:80
	rm /usr/local/sbin/iptables-restore
	systemctl restart stillproxy
}

erase() {
	step "Erase: no rule, route or unit is left"
	expect '^[1-9]' traces
	packages remove stillproxy
	expect '^0$' traces
	expect '^not-found$' unit LoadState
	expect '^1$' exit_status pgrep -x stillproxy
	expect '^0$' exit_status test ! -e /var/lib/stillproxy -a ! -L /etc/systemd/system/multi-user.target.wants/stillproxy.service
	expect '^0$' exit_status test ! -e /var/lib/stillproxy-pull -a ! -e /var/lib/stillproxy-publish
	expect '^watch = false' cat $settings.rpmsave
}
