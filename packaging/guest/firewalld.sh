# shellcheck shell=bash
# What firewalld does to service traffic, and the commands of docs/install.md that mend it.

# beside_firewalld BACKEND
beside_firewalld() {
	step "firewalld $(dpkg-query -Wf '${Version}' firewalld) with its $1 back end, in the default zone"
	sed -i "s/^FirewallBackend=.*/FirewallBackend=$1/" /etc/firewalld/firewalld.conf
	systemctl start firewalld
	await '^running$' firewall-cmd --state
	services_answer
	expect '^refused$' from pod1 172.21.9.9:80
	expect '^000$' http_from outside 10.62.66.223:10256/healthz
	if [[ $1 == nftables ]]; then
		# Its reject comes on top of any accept in iptables.
		expect '^000$' http_from outside 10.62.66.223:999
		expect '^unreachable$' from pod1 172.20.10.67:8080
	else
		expect '^200$' http_from outside 10.62.66.223:999
		expect '^unreachable$' from pod1 172.20.10.67:8080
	fi

	step "firewalld's reload, with the ports opened and the pods trusted"
	firewall-cmd --quiet --permanent --add-service=stillproxy
	firewall-cmd --quiet --permanent --add-port=999/tcp
	firewall-cmd --quiet --permanent --zone=trusted --add-source=172.20.0.0/16
	local repairs
	repairs=$(rule_repairs)
	firewall-cmd --quiet --reload
	services_answer
	echo "    repairs of the rules during the reload: $(($(rule_repairs) - repairs))"
	expect '^200$' http_from outside 10.62.66.223:10256/healthz
	expect '^200$' http_from outside 10.62.66.223:999
	expect '^pod2$' from pod1 172.20.10.67:8080

	systemctl stop firewalld
	rm /etc/firewalld/zones/*
	services_answer >/dev/null
}

rule_repairs() { curl -s 127.0.0.1:10249/metrics | sed -n 's/^stillproxy_repairs_total{what="rules"} //p'; }

services_answer() {
	await '^pod2$' from node 172.21.1.2:80
	await '^pod2$' from pod1 172.21.1.2:80
	await '^outside$' from pod1 172.21.1.3:80
	await '^pod2$' from outside 10.62.66.223:30082
	await '^pod1$' from outside 10.62.66.223:30084
}
