# shellcheck shell=bash
# What firewalld does to service traffic, and the commands of docs/install.md that open the rest.

# beside_firewalld BACKEND tries both modes, and ends in iptables mode.
beside_firewalld() {
	local mode repairs version
	version=$(dpkg-query -Wf '${Version}' firewalld)
	sed -i "s/^FirewallBackend=.*/FirewallBackend=$1/" /etc/firewalld/firewalld.conf
	systemctl start firewalld
	await '^running$' firewall-cmd --state
	for mode in nftables iptables; do
		step "firewalld $version with its $1 back end, $mode mode: services pass, the rest needs opening"
		use_mode "$mode"
		features_work
		expect '^000$' http_from outside 10.62.66.223:10256/healthz
		if [[ $1 == iptables && $version == 0.* ]]; then
			# It rejects at the end of INPUT, and our accepts stand ahead of that.
			expect '^-A INPUT -j REJECT' sh -c 'iptables -S INPUT | tail -n 1'
			expect '^200$' http_from outside 10.62.66.223:999
		else
			expect '^000$' http_from outside 10.62.66.223:999
		fi
		expect '^(unreachable|refused)$' from pod1 172.20.10.67:8080
	done

	firewall-cmd --quiet --permanent --add-service=stillproxy
	expect '^8008/tcp$' firewall-cmd --permanent --service=stillproxy-publish --get-ports
	firewall-cmd --quiet --permanent --add-port=999/tcp
	firewall-cmd --quiet --permanent --zone=trusted --add-source=172.20.0.0/16 --add-source=fd00:20::/64
	for mode in nftables iptables; do
		step "firewalld's reload, $mode mode: an open connection goes on, and flushed rules come back"
		use_mode "$mode"
		repairs=$(repairs_since 0)
		start_traffic hold
		# In an emulated guest the client may give up first. The next command waits for the reload's end.
		firewall-cmd --quiet --reload || true
		await '^running$' firewall-cmd --state
		await '^200$' http_from outside 10.62.66.223:10256/healthz
		services_answer
		stop_traffic
		if [[ $mode == iptables && ($1 == iptables || $version == [01].*) ]]; then
			await '^[1-9]' repairs_since "$repairs"
		fi
		await '^200$' http_from outside 10.62.66.223:999
		await '^pod2$' from pod1 172.20.10.67:8080
		await '^pod2$' between_pods_over_ipv6
	done

	systemctl stop firewalld
	rm /etc/firewalld/zones/*
	services_answer >/dev/null
}

services_answer() {
	await '^pod2$' from node 172.21.1.2:80
	await '^pod2$' from pod1 172.21.1.2:80
	await '^outside$' from pod1 172.21.1.3:80
	await '^pod2$' from outside 10.62.66.223:30082
	await '^pod1$' from outside 10.62.66.223:30084
}
