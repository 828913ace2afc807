# For "promtool test rules". All is well for 20 minutes, but for what must not alert. Then everything breaks.
rule_files: [../alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="stillproxy",instance="a"}', values: 1x20 0x40 }
      - { series: 'stillproxy_state{instance="a",state="failing"}', values: 0x20 1x40 }
      - { series: 'stillproxy_state{instance="a",state="degraded"}', values: 0x20 1x40 }
      - { series: 'stillproxy_state{instance="b",state="ok"}', values: 1x60 }
      - { series: 'stillproxy_service_unavailable{instance="a",service="shop/web",reason="no_endpoints"}', values: _x20 1x40 }
      - { series: 'stillproxy_service_unavailable{instance="b",service="shop/web",reason="no_endpoints"}', values: _x20 1x40 }
      - { series: 'stillproxy_service_unavailable{instance="a",service="shop/edge",reason="no_local_endpoint"}', values: 1x60 }
      - { series: 'stillproxy_endpoint_failing{instance="a",service="shop/web",endpoint="10.0.0.1"}', values: _x13 1 1 stale _x5 1x40 }
      - { series: 'stillproxy_series_omitted{instance="a",metric="endpoint_failing"}', values: 0x20 7x40 }
      - { series: 'stillproxy_refused_total{instance="a",family="IPv4"}', values: 0+5x20 100+600x40 }
      - { series: 'stillproxy_source_age_seconds{instance="a",file="/s/export.json"}', values: 10x20 70+60x40 }
      - { series: 'stillproxy_source_age_seconds{instance="a",file="/s/web.toml"}', values: 9000x60 }
      - { series: 'stillproxy_source_age_seconds{instance="b",file="/s/services.toml",format="published TOML"}', values: 10x20 70+60x40 }
      - { series: 'stillproxy_source_age_seconds{instance="c",file="/s/services.toml",format="published TOML"}', values: 10x60 }
      - { series: 'stillproxy_revision_info{instance="a",revision="1"}', values: 1x60 }
      - { series: 'stillproxy_revision_info{instance="b",revision="2"}', values: _x20 1x40 }
      - { series: 'stillproxy_dns_upstream_up{instance="a",server="10.0.0.53:53"}', values: 1x20 0x40 }
      - { series: 'stillproxy_repairs_total{instance="a",what="rules"}', values: 0x20 0+1x40 }
      # .100 moves once and then has no holder, .101 gets a second one, and .102 goes out of use.
      - { series: 'stillproxy_announced{instance="a",address="10.0.0.100"}', values: 1x5 0x55 }
      - { series: 'stillproxy_announced{instance="b",address="10.0.0.100"}', values: 0x6 1x13 0x40 }
      - { series: 'stillproxy_announced{instance="a",address="10.0.0.101"}', values: 1x60 }
      - { series: 'stillproxy_announced{instance="b",address="10.0.0.101"}', values: 0x20 1x40 }
      - { series: 'stillproxy_announced{instance="a",address="10.0.0.102"}', values: 1x10 stale }
      - { series: 'stillproxy_announced{instance="b",address="10.0.0.102"}', values: 0x11 stale }
      # .103 is routed by two nodes, as it should be.
      - { series: 'stillproxy_announced{instance="a",address="10.0.0.103"}', values: 1x60 }
      - { series: 'stillproxy_announced{instance="b",address="10.0.0.103"}', values: 1x60 }
      - { series: 'stillproxy_route_metric{instance="a",address="10.0.0.103"}', values: 1x60 }
    promql_expr_test:
      - { expr: 'max_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 19m, exp_samples: [] }
    alert_rule_test:
      - alertname: StillproxyDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, job: stillproxy }
            exp_annotations: { summary: "a keeps its rules, but follows no change and repairs nothing" }
      - alertname: StillproxyFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, state: failing }
            exp_annotations: { summary: "The kernel's rules on a do not match the active configuration" }
      - alertname: StillproxyDegraded
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, state: degraded }
            exp_annotations: { summary: "a has a problem, such as a rejected, blocked or rolled back file: see stillproxy status" }
      - alertname: StillproxyServiceUnavailable
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: critical, service: shop/web, reason: no_endpoints }
            exp_annotations: { summary: "shop/web cannot answer on 2 nodes (no_endpoints): see stillproxy history shop/web" }
      - alertname: StillproxyFloatingAddressHolders
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: critical, address: 10.0.0.100 }
            exp_annotations: { summary: "0 nodes hold the floating address 10.0.0.100: see stillproxy status on the peers" }
          - exp_labels: { severity: critical, address: 10.0.0.101 }
            exp_annotations: { summary: "2 nodes hold the floating address 10.0.0.101: see stillproxy status on the peers" }
      - alertname: StillproxyEndpointFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, service: shop/web, endpoint: 10.0.0.1 }
            exp_annotations: { summary: "10.0.0.1 fails the health check of shop/web on 1 nodes" }
      - alertname: StillproxyTooManyToName
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, metric: endpoint_failing }
            exp_annotations: { summary: "a leaves 7 series out of stillproxy_endpoint_failing: see stillproxy status --all" }
      - alertname: StillproxyRefusesConnections
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Clients of a dial an address or port that nothing serves: see stillproxy status" }
      - alertname: StillproxyExportIsOld
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, file: /s/export.json }
            exp_annotations: { summary: "/s/export.json is not renewed on a: see the journal of stillproxy-export, -publish or -pull" }
          - exp_labels: { severity: warning, instance: b, file: /s/services.toml, format: published TOML }
            exp_annotations: { summary: "/s/services.toml is not renewed on b: see the journal of stillproxy-export, -publish or -pull" }
      - alertname: StillproxyNodesDisagree
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The nodes serve different definitions: see stillproxy nodes" }
      - alertname: StillproxyDNSUpstreamDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, server: "10.0.0.53:53" }
            exp_annotations: { summary: "a gets no answers from the DNS server 10.0.0.53:53" }
      - alertname: StillproxyKeepsRepairing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, what: rules }
            exp_annotations: { summary: "Another program keeps changing the rules of a" }
