# shellcheck shell=bash
# What firewalld does to service traffic, and the commands of docs/install.md that mend it.

# beside_firewalld BACKEND
beside_firewalld() {
	step "firewalld $(dpkg-query -Wf '${Version}' firewalld) with its $1 back end: services pass, the rest needs opening"
	sed -i "s/^FirewallBackend=.*/FirewallBackend=$1/" /etc/firewalld/firewalld.conf
	systemctl start firewalld
	await '^running$' firewall-cmd --state
	services_answer
	await '^refused$' from pod1 172.21.9.9:80
	expect '^000$' http_from outside 10.62.66.223:10256/healthz
	expect '^000$' http_from outside 10.62.66.223:999
	expect '^(unreachable|refused)$' from pod1 172.20.10.67:8080

	step "firewalld's reload flushes the rules: they come back, and an open connection goes on"
	firewall-cmd --quiet --permanent --add-service=stillproxy
	firewall-cmd --quiet --permanent --add-port=999/tcp
	firewall-cmd --quiet --permanent --zone=trusted --add-source=172.20.0.0/16
	local repairs
	repairs=$(repairs_since 0)
	start_traffic hold
	# In an emulated guest the client may give up first. The opened port shows the reload's end.
	firewall-cmd --quiet --reload || true
	await '^200$' http_from outside 10.62.66.223:10256/healthz
	services_answer
	stop_traffic
	await '^[1-9]' repairs_since "$repairs"
	await '^200$' http_from outside 10.62.66.223:999
	await '^pod2$' from pod1 172.20.10.67:8080

	systemctl stop firewalld
	rm /etc/firewalld/zones/*
	services_answer >/dev/null
}

repairs_since() { curl -s 127.0.0.1:10249/metrics | awk -v since="$1" '/^stillproxy_repairs_total.*rules/ { print $2 - since }'; }

services_answer() {
	await '^pod2$' from node 172.21.1.2:80
	await '^pod2$' from pod1 172.21.1.2:80
	await '^outside$' from pod1 172.21.1.3:80
	await '^pod2$' from outside 10.62.66.223:30082
	await '^pod1$' from outside 10.62.66.223:30084
}
