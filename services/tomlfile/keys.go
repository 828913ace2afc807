package tomlfile

import (
	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// settingKeys are read by the caller of Decode. They stand here so that a
// service file can say where they belong.
var settingKeys = []string{
	"sources", "proxy_mode", "etcd_prefix", "service_cidr", "cluster_cidr", "flannel_env", "bridge", "masquerade_all", "masquerade_bit",
	"node_name", "zone", "nodeport_addresses", "protected_ports", "maintenance", "watch", "sync_period", "max_removal", "stale_after",
	"nodes", "healthz_address", "metrics_address", "connection_metrics", "state_dir", "run_dir",
}

var serviceKeys = serviceFields(new(services.Service)).Keys()

var (
	settingsAdvice = tomlvalue.Advice{Aliases: map[string]string{
		"serviceclusteriprange": "service_cidr", "podcidr": "cluster_cidr", "hostnameoverride": "node_name",
		"mode": "proxy_mode", "hostname": "node_name", "iptablesmasqueradebit": "masquerade_bit", "iptablessyncperiod": "sync_period",
		"healthzbindaddress": "healthz_address", "metricsbindaddress": "metrics_address",
	}}

	serviceAdvice = tomlvalue.Advice{Guess: true, Aliases: map[string]string{
		"ip": "cluster_ip", "vip": "cluster_ip", "address": "cluster_ip", "portalip": "cluster_ip",
		"backends": "endpoints", "servers": "endpoints", "affinity": "session_affinity",
		"realserver": "endpoints", "server": "endpoints", "virtualserver": "external_ips", "bind": "external_ips",
		"lbalgo": "balance", "lvssched": "balance", "source": "source_address", "usesrc": "source_address",
	}}

	portAdvice = tomlvalue.Advice{Guess: true, Aliases: map[string]string{"proto": "protocol", "target": "target_port"}}

	endpointAdvice = tomlvalue.Advice{Guess: true, Aliases: map[string]string{
		"ip": "address", "addr": "address", "host": "address", "nodename": "node",
		"targetport": "port", "ready": "state", "zone": "for_zones", "check": "health_check",
	}}

	healthCheckAdvice = tomlvalue.Advice{
		Guess: true,
		Aliases: map[string]string{
			"protocol": "type", "status": "expect_status", "periodseconds": "interval",
			"timeoutseconds": "timeout", "failurethreshold": "fall", "successthreshold": "rise",
			"delayloop": "interval", "inter": "interval", "connecttimeout": "timeout", "connectport": "port", "retry": "fall",
			"statuscode": "expect_status", "virtualhost": "host", "onmarkeddown": "close_connections",
		},
		Example: `health_check = { type = "http", path = "/healthz" }, or false for none`,
	}

	nodeAdvice = tomlvalue.Advice{Guess: true, Aliases: map[string]string{"ip": "address"}}
)

var (
	serviceFileHints = hints(
		"it is a setting, so move it to the top of the settings file (stillproxy.toml); if this is that file, name it with --config",
		"move this table to the settings file (stillproxy.toml)")
	settingsFileHints = hints(
		"it is a setting, so move it above the first [table] header",
		"give it a header of its own, with no name before it")
)

// hints says where the keys belong that people put in the wrong table, or bring along from keepalived.
func hints(setting, settingsTable string) map[string]string {
	places := map[string]string{
		"announce":    settingsTable,
		"dns":         settingsTable,
		"overrides":   settingsTable,
		"selector":    "pods are not looked up, so list them in endpoints",
		"type":        "remove it, as a service's type follows from node_port, load_balancer_ips and external_name",
		"name":        `a service is named by its header, such as [services."shop/web"]`,
		"namespace":   `a service is named by its header, such as [services."shop/web"]`,
		"target_port": "it belongs in an entry of ports, such as ports = [{ port = 80, target_port = 8080 }]",
		"node_port":   "it belongs in an entry of ports, such as ports = [{ port = 80, node_port = 30080 }]",
		"protocol":    `it belongs in an entry of ports, such as ports = ["53/udp"]`,
		"weight":      `it belongs in an entry of endpoints, such as { address = "10.0.0.1", weight = 3 }`,

		"sorry_server":        `add it to endpoints, as { address = "10.0.0.9", backup = true, health_check = false }`,
		"persistence_timeout": `set session_affinity = "ClientIP" and session_affinity_timeout`,
		"lb_kind":             `there is only NAT; for endpoints to see the client, set source_address = "client"`,
		"vrrp_sync_group":     `list the addresses below [announce], as together = [["10.0.0.100", "10.1.0.100"]]`,
	}
	for _, key := range []string{"domain", "upstream", "ttl"} {
		places[key] = "it belongs below [dns] in the settings file"
	}
	for _, key := range settingKeys {
		places[key] = setting
	}
	places["traffic_distribution"] = `hints steer traffic, so give each endpoint its own, such as { address = "10.0.0.1", for_zones = "zone-a" }`
	for _, key := range serviceKeys {
		places[key] = `it is a service's key, so put it directly below a header such as [services."shop/web"]`
	}
	return places
}
