# Alert rules for a Prometheus that scrapes Tokenbooth's /metrics as the job `tokenbooth`.
# They mirror the box's own alerts at their default settings. Check with:
#   promtool test rules prometheus-rules.test.yml
groups:
  - name: tokenbooth-burn
    rules:
      - record: tokenbooth:slo_burn:rate5m
        expr: |
          rate(tokenbooth_slo_bad_events_total[5m]) / (rate(tokenbooth_slo_events_total[5m]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate30m
        expr: |
          rate(tokenbooth_slo_bad_events_total[30m]) / (rate(tokenbooth_slo_events_total[30m]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate1h
        expr: |
          rate(tokenbooth_slo_bad_events_total[1h]) / (rate(tokenbooth_slo_events_total[1h]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate2h
        expr: |
          rate(tokenbooth_slo_bad_events_total[2h]) / (rate(tokenbooth_slo_events_total[2h]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate6h
        expr: |
          rate(tokenbooth_slo_bad_events_total[6h]) / (rate(tokenbooth_slo_events_total[6h]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate1d
        expr: |
          rate(tokenbooth_slo_bad_events_total[1d]) / (rate(tokenbooth_slo_events_total[1d]) > 0)
          / (1 - tokenbooth_slo_target)
      - record: tokenbooth:slo_burn:rate3d
        expr: |
          rate(tokenbooth_slo_bad_events_total[3d]) / (rate(tokenbooth_slo_events_total[3d]) > 0)
          / (1 - tokenbooth_slo_target)
      - alert: TokenboothFastBurn
        expr: |
          (tokenbooth:slo_burn:rate1h > 14.4 and tokenbooth:slo_burn:rate5m > 14.4
            and increase(tokenbooth_slo_events_total[1h]) >= 20
            and increase(tokenbooth_slo_bad_events_total[1h]) >= 5)
          or (tokenbooth:slo_burn:rate6h > 6 and tokenbooth:slo_burn:rate30m > 6
            and increase(tokenbooth_slo_events_total[6h]) >= 20
            and increase(tokenbooth_slo_bad_events_total[6h]) >= 5)
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pool }}, {{ $labels.tier }}: {{ $labels.sli }} burns its budget fast"
          runbook: tokenbooth explain --runbook slo-breach
      - alert: TokenboothSlowBurn
        expr: |
          (tokenbooth:slo_burn:rate1d > 3 and tokenbooth:slo_burn:rate2h > 3
            and increase(tokenbooth_slo_events_total[1d]) >= 20
            and increase(tokenbooth_slo_bad_events_total[1d]) >= 5)
          or (tokenbooth:slo_burn:rate3d > 1 and tokenbooth:slo_burn:rate6h > 1
            and increase(tokenbooth_slo_events_total[3d]) >= 20
            and increase(tokenbooth_slo_bad_events_total[3d]) >= 5)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pool }}, {{ $labels.tier }}: {{ $labels.sli }} will overspend its budget"
          runbook: tokenbooth explain --runbook slo-breach

  - name: tokenbooth-box
    rules:
      - alert: TokenboothUnreachable
        expr: up{job="tokenbooth"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The controller does not answer"
          runbook: tokenbooth explain --runbook gateway-down
      - alert: TokenboothGatewayDown
        expr: tokenbooth_gateway_up == 0 and tokenbooth_maintenance == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The gateway is not running"
          runbook: tokenbooth explain --runbook gateway-down
      - alert: TokenboothPreemptionThrash
        expr: rate(tokenbooth_preemptions_total[2m]) * 60 >= 3
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pool }} keeps preempting requests"
          runbook: tokenbooth explain --runbook kv-out-of-memory-and-preemption
      - alert: TokenboothSettlementLag
        expr: tokenbooth_settlement_lag_seconds > 300
        labels: {severity: page}
        annotations:
          summary: "Nothing has been settled for over 5 minutes"
          runbook: tokenbooth explain --runbook store-trouble
      - alert: TokenboothCanaryFailed
        expr: increase(tokenbooth_canary_leaks_total[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: "The canary found a leak between trust groups"
          runbook: tokenbooth explain --runbook isolation-alarm
      - alert: TokenboothCanaryStale
        expr: tokenbooth_canary_stale_engines > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "An engine has passed no canary in time"
          runbook: tokenbooth explain --runbook isolation-alarm
      - alert: TokenboothGpuFault
        expr: tokenbooth_gpu_fault == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.gpu }} is faulty or missing"
          runbook: tokenbooth explain --runbook gpu-fault
      - alert: TokenboothGpuThrottled
        expr: tokenbooth_gpu_throttled == 1
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.gpu }} is throttled"
          runbook: tokenbooth explain --runbook gpu-fault
      - alert: TokenboothCrashLoop
        expr: tokenbooth_pool_failed == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pool }} has given up starting engines"
          runbook: tokenbooth explain --runbook crash-loop
      - alert: TokenboothDiskNearlyFull
        expr: |
          tokenbooth_disk_free_bytes / tokenbooth_disk_size_bytes < 0.1
          and tokenbooth_disk_free_bytes < 100 * 2^30
        labels: {severity: ticket}
        annotations:
          summary: "The store's disk is nearly full"
          runbook: tokenbooth explain --runbook store-trouble
      - alert: TokenboothDiskFull
        expr: tokenbooth_disk_free_bytes < 2^30
        labels: {severity: page}
        annotations:
          summary: "The store's disk has under 1 GiB free"
          runbook: tokenbooth explain --runbook store-trouble
      - alert: TokenboothStoreDegraded
        expr: tokenbooth_store_degraded == 1
        labels: {severity: page}
        annotations:
          summary: "The store takes no writes"
          runbook: tokenbooth explain --runbook store-trouble
