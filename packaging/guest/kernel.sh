# shellcheck shell=bash disable=SC2154 # life.sh sets the paths
# What depends on the guest's kernel and nft: each kind of rule, both proxy modes, and tracing.

add_features() {
	step "Affinity, a port range, IPv6, built-in DNS and a floating address, inside the unit's limits"
	sed -i 's|^service_cidr.*|service_cidr = ["172.21.0.0/16", "fd00:21::/112"]\nproxy_mode = "iptables"|' $settings
	cat >>$settings <<-END
		[dns]
		address = "172.21.0.10"
		upstream = ["127.0.0.1:5353"]
		[announce]
		addresses = ["10.62.66.100"]
		peers = ["10.62.66.223"]
	END
	echo 'nameserver 172.21.0.10' >/etc/resolv.conf
	cp features.toml $sources
	systemctl reload stillproxy
	features_work
}

features_work() {
	services_answer
	await '^refused$' from pod1 172.21.9.9:80
	expect '^refused$' from node 172.21.9.9:80
	expect '^refused$' from pod1 172.21.2.1:80
	expect '^refused$' from outside 10.62.66.223:30201
	expect '^pod[12]$' answers_from node 172.21.2.2:80
	expect '^pod1 pod2$' answers_from pod1 172.21.2.3:80
	expect '^pod2$' from pod1 172.21.2.4:8080
	await '^pod2$' from node '[fd00:21::5]:80'
	systemctl is-active --quiet firewalld || await '^pod2$' between_pods_over_ipv6
	expect '^refused$' from pod1 '[fd00:21::9]:80'
	expect '^172.21.1.2 ' inside pod1 getent ahostsv4 steady.default.svc.cluster.local
	ip -n outside neighbour flush dev eth0
	await '^pod2$' from outside 10.62.66.100:8080
	expect '^refused$' from outside 10.62.66.100:10256
	await '^0$' exit_status stillproxy status
}

# The endpoint first has to find its client on the bridge, by neighbour discovery.
between_pods_over_ipv6() {
	ip -n pod2 neighbour flush dev eth0
	from pod1 '[fd00:21::5]:80'
}

set_mode() { sed -i "s/^proxy_mode.*/proxy_mode = \"$1\"/" $settings; }

use_mode() {
	set_mode "$1"
	systemctl reload stillproxy
	expect "^$1$" curl -s 127.0.0.1:10249/proxyMode
}

change_the_mode() {
	step "From iptables mode to nftables mode and back: no connection is lost, and no rule left"
	start_traffic
	use_mode nftables
	expect '^0$' count_lines STILL iptables-save -t nat
	features_work
	local chosen
	chosen=$(from outside 10.62.66.223:30202)
	systemctl restart stillproxy
	expect "^$chosen$" answers_from outside 10.62.66.223:30202
	expect '^0$' exit_status stillproxy diff
	expect '^172.20.10.67 +ready +yes +[1-9]' stillproxy status steady
	use_mode iptables
	expect '^0$' count_lines stillproxy nft list tables
	stop_traffic
}

count_lines() { "${@:2}" | grep -c "$1"; }

load_with_nft() {
	step "$(nft --version) loads what render prints, and its own listing"
	use_mode nftables
	expect 'table ip6 stillproxy' nft list ruleset
	if old_nft; then
		expect 'Error: ' nft --check -f <(stillproxy render)
		return
	fi
	systemctl stop stillproxy
	stillproxy render | nft -f -
	stillproxy render --ipv6 | nft -f -
	services_answer
	expect '^pod[12]$' answers_from node 172.21.2.2:80
	expect '^0$' exit_status stillproxy diff
	nft list ruleset >/tmp/saved.nft
	nft flush ruleset
	nft -f /tmp/saved.nft
	services_answer
	expect '^0$' exit_status stillproxy diff
	systemctl start stillproxy
	features_work
}

# It can neither read a counter in a map, nor a map whose key and data are different concatenations.
old_nft() { gives ' v0\.' nft --version; }

# trace_a_connection MODE
trace_a_connection() {
	step "Trace a connection in $1 mode"
	use_mode "$1"
	start_trace 5m
	expect '^pod2$' from outside 10.62.66.223:30082
	kill -INT "$tracer"
	wait "$tracer"
	expect 'translated to 172.20.10.67:8080' cat /tmp/trace
	expect '^1 connection: 1 answered' cat /tmp/trace
	expect '^0$' count_lines stillproxy-trace nft list tables
}

start_trace() {
	: >/tmp/trace
	stillproxy trace steady --from 10.62.66.1 --for "$1" >/tmp/trace 2>&1 &
	tracer=$!
	await '^tracing' cat /tmp/trace
}

kill_a_trace() {
	step "A killed trace leaves no table, or before Linux 5.12 one that stops tracing, and that the next trace removes"
	start_trace 8s
	kill -KILL "$tracer"
	wait "$tracer" || true
	if dpkg --compare-versions "$(uname -r)" lt 5.12; then
		expect expires nft list table inet stillproxy-trace
		await '^0$' count_lines expires nft list table inet stillproxy-trace
		expect '^tracing' stillproxy trace steady --for 1s
	fi
	await '^0$' count_lines stillproxy-trace nft list tables
}

lack_a_module() {
	step "On a kernel that lacks a module, nftables mode is refused and nothing changes"
	echo 'install nft_numgen /bin/false' >/etc/modprobe.d/lacking.conf
	local before
	before=$(iptables -t nat -S && iptables -S)
	start_traffic
	set_mode nftables
	expect 'nothing was changed: nftables mode needs' stillproxy reload
	expect '^1$' exit_status stillproxy status
	expect '^0$' count_lines stillproxy nft list tables
	[[ $(iptables -t nat -S && iptables -S) == "$before" ]]
	use_mode iptables
	stop_traffic
	rm /etc/modprobe.d/lacking.conf
}

prepare_nftables_alone() {
	step "Reboot without iptables, and with a stale table in /etc/nftables.conf"
	dpkg --remove --force-depends iptables &>/dev/null
	packages install ./release-2.rpm
	mv $settings.rpmsave $settings
	set_mode nftables
	service steady 2 172.20.10.66 >$sources/steady.toml
	echo 'flush ruleset' >/etc/nftables.conf
	old_nft || stillproxy render >>/etc/nftables.conf
	service steady 2 172.20.10.67 >$sources/steady.toml
	systemctl --quiet enable nftables stillproxy
}

nftables_alone() {
	step "nftables mode with no iptables, after nftables.service"
	expect '^active$' systemctl is-active nftables
	(($(systemctl show --value -p ActiveEnterTimestampMonotonic nftables) <= $(unit InactiveExitTimestampMonotonic)))
	expect '^0$' unit NRestarts
	make_network
	features_work
	systemctl restart nftables
	features_work
	expect '^[1-9]' repairs_since 0
}
