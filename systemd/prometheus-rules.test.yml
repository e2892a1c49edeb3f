# promtool test rules prometheus-rules.test.yml
rule_files: [prometheus-rules.yml]
evaluation_interval: 1m

tests:
  - name: half of the requests are slow for 30 minutes of the second hour
    interval: 1m
    input_series:
      - series: 'tokenbooth_slo_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+100x180
      - series: 'tokenbooth_slo_bad_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+0x60 50+50x29 1500+0x89
      - series: 'tokenbooth_slo_target{pool="chat",tier="shared",sli="first_token"}'
        values: 0.99+0x180
    promql_expr_test:
      - eval_time: 60m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 85m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothFastBurn"}', value: 1}
          - {labels: '{alertname="TokenboothSlowBurn"}', value: 1}
      - eval_time: 125m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothSlowBurn"}', value: 1}

  - name: a steady 2% earns a ticket and no page
    interval: 1m
    input_series:
      - series: 'tokenbooth_slo_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+100x180
      - series: 'tokenbooth_slo_bad_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+2x180
      - series: 'tokenbooth_slo_target{pool="chat",tier="shared",sli="first_token"}'
        values: 0.99+0x180
    promql_expr_test:
      - eval_time: 120m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothSlowBurn"}', value: 1}

  - name: a handful of requests fires nothing
    interval: 1m
    input_series:
      - series: 'tokenbooth_slo_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+0x10 3+0x170
      - series: 'tokenbooth_slo_bad_events_total{pool="chat",tier="shared",sli="first_token"}'
        values: 0+0x10 3+0x170
      - series: 'tokenbooth_slo_target{pool="chat",tier="shared",sli="first_token"}'
        values: 0.99+0x180
    promql_expr_test:
      - eval_time: 13m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []

  - name: preemption must last ten minutes
    interval: 1m
    input_series:
      - series: 'tokenbooth_preemptions_total{pool="chat"}'
        values: 0+10x30
    promql_expr_test:
      - eval_time: 9m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 12m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothPreemptionThrash"}', value: 1}

  - name: maintenance is no outage
    interval: 1m
    input_series:
      - series: 'tokenbooth_gateway_up'
        values: 0+0x10
      - series: 'tokenbooth_maintenance'
        values: 1+0x4 0+0x5
    promql_expr_test:
      - eval_time: 4m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 7m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothGatewayDown"}', value: 1}

  - name: everything else, first well and then wrong
    interval: 1m
    input_series:
      - series: 'up{job="tokenbooth"}'
        values: 1 1 0 0 0
      - series: 'tokenbooth_settlement_lag_seconds'
        values: 1 1 200 260 320
      - series: 'tokenbooth_canary_leaks_total'
        values: 0 0 1 1 1
      - series: 'tokenbooth_canary_stale_engines'
        values: 0 0 1 1 1
      - series: 'tokenbooth_gpu_fault{gpu="GPU-1"}'
        values: 0 0 1 1 1
      - series: 'tokenbooth_gpu_throttled{gpu="GPU-2"}'
        values: 0 0 1 1 1
      - series: 'tokenbooth_pool_failed{pool="chat"}'
        values: 0 0 1 1 1
      - series: 'tokenbooth_disk_size_bytes'
        values: 1e12+0x4
      - series: 'tokenbooth_disk_free_bytes'
        values: 5e11 5e11 1e8 1e8 1e8
      - series: 'tokenbooth_store_degraded'
        values: 0 0 1 1 1
    promql_expr_test:
      - eval_time: 1m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 4m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TokenboothUnreachable"}', value: 1}
          - {labels: '{alertname="TokenboothSettlementLag"}', value: 1}
          - {labels: '{alertname="TokenboothCanaryFailed"}', value: 1}
          - {labels: '{alertname="TokenboothCanaryStale"}', value: 1}
          - {labels: '{alertname="TokenboothGpuFault"}', value: 1}
          - {labels: '{alertname="TokenboothGpuThrottled"}', value: 1}
          - {labels: '{alertname="TokenboothCrashLoop"}', value: 1}
          - {labels: '{alertname="TokenboothDiskNearlyFull"}', value: 1}
          - {labels: '{alertname="TokenboothDiskFull"}', value: 1}
          - {labels: '{alertname="TokenboothStoreDegraded"}', value: 1}
