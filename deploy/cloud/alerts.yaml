# Prometheus alert rules. They expect every replica's /metrics in a job named hushfleet.
groups:
  - name: hushfleet
    rules:
      - alert: HushfleetNotReady
        expr: absent(hushfleet_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can store records. Devices queue them, and no alert reaches a reader.
      - alert: HushfleetReplicaDown
        expr: up{job="hushfleet"} == 0 or hushfleet_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or cannot write to the database."
      - alert: HushfleetDiskFull
        expr: max(max_over_time(hushfleet_disk_full[2m])) == 1
        labels: {severity: critical}
        annotations:
          summary: The database's disk is full. Enlarge it, lower --keep-days, or erase a device.
      - alert: HushfleetObjectStoreDown
        expr: min(hushfleet_object_store_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The object store does not answer. Reports arrive, and requests wait on devices.
      - alert: HushfleetNoCoordinator
        expr: sum(hushfleet_coordinator) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica runs training and retention.
      - alert: HushfleetWorkersBehind
        expr: max(hushfleet_waiting_records > 100 and delta(hushfleet_waiting_records[10m]) >= 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Records wait for answers, and their number is not falling. Add workers.
      - alert: HushfleetWorkersDying
        expr: sum(increase(hushfleet_worker_deaths_total[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying, often for want of memory.
      - alert: HushfleetCallsFailing
        expr: >-
          sum(rate(hushfleet_calls_total{method="Submit", code!~"OK|FAILED_PRECONDITION"}[5m]))
          / sum(rate(hushfleet_calls_total{method="Submit"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of records are turned away. The log and the calls' codes say why.
      - alert: HushfleetDevicesGone
        expr: sum(hushfleet_attached_devices) < 0.8 * max_over_time(sum(hushfleet_attached_devices)[1d:5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A fifth of the devices have left since the day's peak. `hushfleet status` names them.
      - alert: HushfleetCertificateEnding
        expr: min(hushfleet_certificate_expiry_timestamp_seconds) - time() < 120 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cloud's certificate ends within 120 days. Have the owner run `hushfleet renew`.
