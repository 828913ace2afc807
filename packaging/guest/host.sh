# shellcheck shell=bash
# The guest's network, and the words in which the steps are written.

step() { printf '\n== %s (at %s s)\n' "$*" $SECONDS; }

fail() {
	echo "FAIL: $*" >&2
	journalctl --no-pager -n 40 -u 'stillproxy*' >&2
	poweroff --force
}
trap '((BASH_SUBSHELL)) || fail "${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR

# gives PATTERN COMMAND... succeeds if a line of the command's output matches.
gives() {
	output=$("${@:2}" 2>&1) || true
	match=$(grep -m1 -E -- "$1" <<<"$output")
}

# expect PATTERN COMMAND... shows the matching line, or ends the test.
expect() {
	gives "$@" || fail "'${*:2}' should give /$1/, and gave: $output"
	echo "ok  ${*:2}  ->  ${match#"${match%%[![:space:]]*}"}"
}

# await PATTERN COMMAND... is expect with patience.
await() {
	local end=$((SECONDS + 180))
	until gives "$@" || ((SECONDS > end)); do sleep 0.5; done
	expect "$@"
}

unit() { systemctl show --value -p "$1" stillproxy; }
exit_status() { "$@" >/dev/null 2>&1 && echo 0 || echo $?; }
ruleset() {
	if [[ -e /usr/sbin/iptables-save ]]; then iptables-save && ip6tables-save; fi
	nft list tables && ip route && ip -6 route
}
traces() { ruleset | grep -c -e STILL -e stillproxy -e '^172\.21\.' -e '^fd00:21:'; }
repairs_since() { curl -s 127.0.0.1:10249/metrics | awk -v since="$1" '/^stillproxy_repairs_total.*rules/ { print $2 - since }'; }

# packages COMMAND... runs dnf, which has no repository here.
packages() { dnf --assumeyes --quiet --releasever=1 "$@"; }

# from HOST ADDRESS prints what a new connection from node, outside or a pod meets.
from() { inside "$1" /test/peer ask "$2"; }
answers_from() { inside "$1" /test/peer poll "$2"; }
http_from() { inside "$1" curl -s -m 20 -o /dev/null -w '%{http_code}' "http://$2"; }
inside() { if [[ $1 == node ]]; then "${@:2}"; else ip netns exec "$@"; fi; }

#   outside 10.62.66.1 ── eth0 10.62.66.223, docker0 172.20.10.65 ── pod1 .66, pod2 .67
make_network() {
	ip link add docker0 up type bridge
	ip address add 172.20.10.65/26 dev docker0
	ip address add fd00:20::1/64 dev docker0 nodad
	add_host outside eth0 10.62.66.1/24 10.62.66.223
	ip address add 10.62.66.223/24 dev eth0
	for n in 1 2; do
		add_host pod$n veth$n 172.20.10.$((65 + n))/26 172.20.10.65
		ip link set veth$n master docker0
		ip -n pod$n address add fd00:20::1$n/64 dev eth0 nodad
		ip -n pod$n route add default via fd00:20::1
	done
}

# add_host NAME LINK ADDRESS GATEWAY
add_host() {
	ip netns add "$1"
	ip link add "$2" up type veth peer name eth0 netns "$1"
	ip -n "$1" -batch - <<-END
		link set lo up
		link set eth0 up
		address add $3 dev eth0
		route add default via $4
	END
	ip netns exec "$1" /test/peer serve "$1" &
}

# start_traffic [hold]
start_traffic() {
	: >/tmp/traffic
	ip netns exec pod1 /test/peer "${1:-steady}" 172.21.1.2:80 >/tmp/traffic 2>&1 &
	traffic=$!
	await connected cat /tmp/traffic >/dev/null
}

stop_traffic() {
	kill "$traffic" || true
	wait "$traffic" || true
	expect '^[1-9].*none lost' cat /tmp/traffic
}
