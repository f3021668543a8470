# promtool test rules alert_cases.yml
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - name: an outage alerts, and a reboot does not
    interval: 1m
    input_series:
      - series: 'up{job="plateful", instance="faulty"}'
        values: 0x10
      - series: 'up{job="plateful", instance="rebooted"}'
        values: 1 1 0 0 0 1x5
    alert_rule_test:
      - {eval_time: 4m, alertname: PlatefulDown, exp_alerts: []}
      - eval_time: 5m
        alertname: PlatefulDown
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty does not respond"}

  - name: the daemon's errors alert, and a caller's do not
    interval: 1m
    input_series:
      - series: 'plateful_call_seconds_count{job="plateful", instance="faulty", method="Classify", code="OK"}'
        values: 0+8x30
      - series: 'plateful_call_seconds_count{job="plateful", instance="faulty", method="Classify", code="INTERNAL"}'
        values: 0+2x30
      - series: 'plateful_call_seconds_count{job="plateful", instance="healthy", method="Classify", code="INVALID_ARGUMENT"}'
        values: 0+8x30
      - series: 'plateful_call_seconds_count{job="plateful", instance="idle", method="Classify", code="INTERNAL"}'
        values: 5x30
    alert_rule_test:
      - eval_time: 25m
        alertname: PlatefulCallsFailing
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty fails 20% of its kiosk calls"}

  - name: free disk under 512 MiB alerts
    interval: 1m
    input_series:
      - series: 'plateful_free_disk_bytes{job="plateful", instance="faulty"}'
        values: 104857600x15
      - series: 'plateful_free_disk_bytes{job="plateful", instance="healthy"}'
        values: 536870912x15
    alert_rule_test:
      - eval_time: 15m
        alertname: PlatefulDiskFull
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty has 100MiB of free disk"}

  - name: storage over 90% of the budget alerts
    interval: 1m
    input_series:
      - series: 'plateful_storage_bytes{job="plateful", instance="faulty"}'
        values: 95x15
      - series: 'plateful_storage_budget_bytes{job="plateful", instance="faulty"}'
        values: 100x15
      - series: 'plateful_storage_bytes{job="plateful", instance="healthy"}'
        values: 95x15
      - series: 'plateful_storage_budget_bytes{job="plateful", instance="healthy"}'
        values: 200x15
    alert_rule_test:
      - eval_time: 15m
        alertname: PlatefulStorageBudgetFull
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty uses 95% of its storage budget"}

  - name: only a persistent warning alerts
    interval: 1m
    input_series:
      - series: 'plateful_warnings{job="plateful", instance="faulty"}'
        values: 2x20
      - series: 'plateful_warnings{job="plateful", instance="healthy"}'
        values: 0x10 1x10
    alert_rule_test:
      - eval_time: 20m
        alertname: PlatefulStatusWarning
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty has a warning, which `plateful fleet status` shows"}

  - name: three restarts alert, and one does not
    interval: 1m
    input_series:
      - series: 'plateful_start_time_seconds{job="plateful", instance="faulty"}'
        values: 1 2 3 4x10
      - series: 'plateful_start_time_seconds{job="plateful", instance="healthy"}'
        values: 1 2x12
    alert_rule_test:
      - eval_time: 10m
        alertname: PlatefulRestarting
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty restarted 3 times in an hour"}

  - name: a slow 95th percentile alerts
    interval: 1m
    input_series:
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="faulty", method="Classify", code="OK", le="2.0"}'
        values: 0+80x30
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="faulty", method="Classify", code="OK", le="5.0"}'
        values: 0+100x30
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="faulty", method="Classify", code="OK", le="+Inf"}'
        values: 0+100x30
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="healthy", method="Classify", code="OK", le="2.0"}'
        values: 0+99x30
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="healthy", method="Classify", code="OK", le="5.0"}'
        values: 0+100x30
      - series: 'plateful_call_seconds_bucket{job="plateful", instance="healthy", method="Classify", code="OK", le="+Inf"}'
        values: 0+100x30
    alert_rule_test:
      - eval_time: 30m
        alertname: PlatefulSlowClassify
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty takes over 2 s for 5% of its Classify calls"}

  - name: a high flagged share alerts only with enough bills
    interval: 1m
    input_series:
      - series: 'plateful_bills_total{job="plateful", instance="faulty", result="needs_review"}'
        values: 0+3x60
      - series: 'plateful_bills_total{job="plateful", instance="faulty", result="complete"}'
        values: 0+1x60
      - series: 'plateful_bills_total{job="plateful", instance="healthy", result="needs_review"}'
        values: 0+1x60
      - series: 'plateful_bills_total{job="plateful", instance="healthy", result="complete"}'
        values: 0+3x60
      - series: 'plateful_bills_total{job="plateful", instance="idle", result="needs_review"}'
        values: 0+1x5 5x55
    alert_rule_test:
      - eval_time: 1h
        alertname: PlatefulBillsFlagged
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty flags 75% of its bills"}

  - name: a minority's catalog alerts, and the source does not
    interval: 1m
    input_series:
      - series: 'plateful_catalog_info{job="plateful", instance="one", digest="new"}'
        values: 1x70
      - series: 'plateful_catalog_info{job="plateful", instance="two", digest="new"}'
        values: 1x70
      - series: 'plateful_catalog_info{job="plateful", instance="stale", digest="old"}'
        values: 1x70
      - series: 'plateful_catalog_info{job="plateful", instance="source"}'
        values: 1x70
    alert_rule_test:
      - {eval_time: 30m, alertname: PlatefulCatalogDiffers, exp_alerts: []}
      - eval_time: 70m
        alertname: PlatefulCatalogDiffers
        exp_alerts:
          - exp_labels: {job: plateful, instance: stale, severity: warning, digest: old}
            exp_annotations: {summary: "stale does not have the majority's catalog"}

  - name: without a majority every synced device alerts
    interval: 1m
    input_series:
      - series: 'plateful_catalog_info{job="plateful", instance="one", digest="new"}'
        values: 1x70
      - series: 'plateful_catalog_info{job="plateful", instance="two", digest="old"}'
        values: 1x70
    alert_rule_test:
      - eval_time: 70m
        alertname: PlatefulCatalogDiffers
        exp_alerts:
          - exp_labels: {job: plateful, instance: one, severity: warning, digest: new}
            exp_annotations: {summary: "one does not have the majority's catalog"}
          - exp_labels: {job: plateful, instance: two, severity: warning, digest: old}
            exp_annotations: {summary: "two does not have the majority's catalog"}

  - name: an edited catalog alerts
    interval: 1m
    input_series:
      - series: 'plateful_catalog_modified{job="plateful", instance="faulty"}'
        values: 1x70
      - series: 'plateful_catalog_modified{job="plateful", instance="healthy"}'
        values: 0x70
    alert_rule_test:
      - eval_time: 70m
        alertname: PlatefulCatalogModified
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty has edited its catalog after the last sync"}

  - name: a trial alerts after six hours
    interval: 1m
    input_series:
      - series: 'plateful_on_trial{job="plateful", instance="faulty"}'
        values: 1x360
      - series: 'plateful_on_trial{job="plateful", instance="healthy"}'
        values: 0x360
    alert_rule_test:
      - {eval_time: 5h, alertname: PlatefulReleaseUncommitted, exp_alerts: []}
      - eval_time: 6h
        alertname: PlatefulReleaseUncommitted
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty serves a release that is still on trial"}

  - name: dropped review images alert, and a counter reset does not
    interval: 1m
    input_series:
      - series: 'plateful_review_dropped_total{job="plateful", instance="faulty"}'
        values: 0x5 3x5
      - series: 'plateful_review_dropped_total{job="plateful", instance="restarted"}'
        values: 3x5 0x5
    alert_rule_test:
      - eval_time: 10m
        alertname: PlatefulReviewImagesDropped
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty discards images before a technician reviews them"}

  - name: dropped decisions alert for an hour
    interval: 1m
    input_series:
      - series: 'plateful_dropped_decisions_total{job="plateful", instance="faulty"}'
        values: 0x5 3x70
    alert_rule_test:
      - eval_time: 10m
        alertname: PlatefulDecisionsDropped
        exp_alerts:
          - exp_labels: {job: plateful, instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty has gaps in its decision log"}
      - {eval_time: 70m, alertname: PlatefulDecisionsDropped, exp_alerts: []}
