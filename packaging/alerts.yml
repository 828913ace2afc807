# Prometheus alert rules for stillproxy. Name this file under rule_files, and call the scrape job "stillproxy".
groups:
  - name: stillproxy
    rules:
      - alert: StillproxyDown
        expr: up{job="stillproxy"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps its rules, but follows no change and repairs nothing"
      - alert: StillproxyFailing
        expr: stillproxy_state{state=~"starting|failing"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The kernel's rules on {{ $labels.instance }} do not match the active configuration"
      - alert: StillproxyDegraded
        expr: stillproxy_state{state="degraded"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a problem, such as a rejected, blocked or rolled back file: see stillproxy status"
      # One alert for all nodes. Under a Local policy, most nodes are meant to have no endpoint.
      - alert: StillproxyServiceUnavailable
        expr: count by (service, reason) (stillproxy_service_unavailable{reason!="no_local_endpoint"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} cannot answer on {{ $value }} nodes ({{ $labels.reason }}): see stillproxy history {{ $labels.service }}"
      # Only addresses that a service uses have a series. Scrape every peer, or a holder goes uncounted.
      # A routed address may have any number of holders but none.
      - alert: StillproxyFloatingAddressHolders
        expr: sum by (job, address) (stillproxy_announced) != 1 unless on (job, address) stillproxy_route_metric
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} nodes hold the floating address {{ $labels.address }}: see stillproxy status on the peers"
      - alert: StillproxyEndpointFailing
        expr: count by (service, endpoint) (stillproxy_endpoint_failing)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.endpoint }} fails the health check of {{ $labels.service }} on {{ $value }} nodes"
      - alert: StillproxyTooManyToName
        expr: stillproxy_series_omitted > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} leaves {{ $value }} series out of stillproxy_{{ $labels.metric }}: see stillproxy status --all"
      - alert: StillproxyRefusesConnections
        expr: sum without (family) (rate(stillproxy_refused_total[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.instance }} dial an address or port that nothing serves: see stillproxy status"
      - alert: StillproxyExportIsOld
        expr: (stillproxy_source_age_seconds{file=~".*/export.json"} or stillproxy_source_age_seconds{format="published TOML"}) > 120
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} is not renewed on {{ $labels.instance }}: see the journal of stillproxy-export, -publish or -pull"
      # Nodes are scraped at different moments, so under steady change they always seem to differ. A difference
      # counts only if some node has lately kept one revision for 3 minutes: nodes that agree would have shown it.
      # With a scrape or evaluation interval above 1 minute, multiply all the times here.
      - alert: StillproxyNodesDisagree
        expr: |
          count(count by (revision) (stillproxy_revision_info)) > 1
          and on ()
          min_over_time((count without (revision) (count_over_time(stillproxy_revision_info[3m])))[5m:1m]) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The nodes serve different definitions: see stillproxy nodes"
      - alert: StillproxyDNSUpstreamDown
        expr: stillproxy_dns_upstream_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gets no answers from the DNS server {{ $labels.server }}"
      - alert: StillproxyKeepsRepairing
        expr: increase(stillproxy_repairs_total[1h]) > 10
        labels: { severity: warning }
        annotations:
          summary: "Another program keeps changing the {{ $labels.what }} of {{ $labels.instance }}"
