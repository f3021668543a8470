# Prometheus alert rules for devices that the job "plateful" scrapes; see docs/monitoring.md.
# Every threshold is a heuristic. Those for bills and disks equal `plateful fleet status`'s.
groups:
  - name: plateful
    rules:
      - alert: PlatefulDown
        expr: up{job="plateful"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond"

      - alert: PlatefulCallsFailing
        # These codes are the daemon's faults and overload, not a caller's errors.
        expr: |
          sum by (job, instance) (rate(plateful_call_seconds_count{method=~"Classify|ClassifyItems|DiffShelves", code=~"INTERNAL|UNKNOWN|DATA_LOSS|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION"}[10m]))
            / sum by (job, instance) (rate(plateful_call_seconds_count{method=~"Classify|ClassifyItems|DiffShelves"}[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its kiosk calls"

      - alert: PlatefulDiskFull
        expr: plateful_free_disk_bytes < 512 * 2^20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B of free disk"

      - alert: PlatefulStorageBudgetFull
        expr: plateful_storage_bytes / plateful_storage_budget_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its storage budget"

      - alert: PlatefulStatusWarning
        expr: plateful_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a warning, which `plateful fleet status` shows"

      - alert: PlatefulRestarting
        expr: changes(plateful_start_time_seconds[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in an hour"

      - alert: PlatefulSlowClassify
        expr: |
          histogram_quantile(0.95, sum by (job, instance, le) (rate(plateful_call_seconds_bucket{method="Classify", code="OK"}[10m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 2 s for 5% of its Classify calls"

      - alert: PlatefulBillsFlagged
        expr: |
          sum by (job, instance) (increase(plateful_bills_total{result="needs_review"}[3h]))
            / (sum by (job, instance) (increase(plateful_bills_total[3h])) >= 20) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} flags {{ $value | humanizePercentage }} of its bills"

      - alert: PlatefulCatalogDiffers
        # A device that was never synced, such as the source, has an empty digest.
        expr: |
          plateful_catalog_info{digest!=""} unless on (job, digest) (
            count by (job, digest) (plateful_catalog_info{digest!=""})
              > on (job) group_left () count by (job) (plateful_catalog_info{digest!=""}) / 2
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not have the majority's catalog"

      - alert: PlatefulCatalogModified
        expr: plateful_catalog_modified == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has edited its catalog after the last sync"

      - alert: PlatefulReleaseUncommitted
        expr: plateful_on_trial == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a release that is still on trial"

      - alert: PlatefulReviewImagesDropped
        expr: increase(plateful_review_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} discards images before a technician reviews them"

      - alert: PlatefulDecisionsDropped
        expr: increase(plateful_dropped_decisions_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has gaps in its decision log"
