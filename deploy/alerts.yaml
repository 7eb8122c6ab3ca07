# Prometheus rules. Every node reports the same figures for queues and sagas, hence `max`.
# They take `job` to name one cluster.
groups:
  - name: ringway
    rules:
      # The first part names a cluster that has reported within a day. The second holds when none reports at all.
      - alert: RingwayDown
        expr: >-
          (group by (job) (last_over_time(ringway_ring_members[1d])) unless group by (job) (ringway_ring_members))
          or on () absent(ringway_ring_members)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node reports its metrics. All are down, or Prometheus cannot reach them."
      - alert: RingwayNodeDown
        expr: up == 0 and on (job) last_over_time(ringway_ring_members[1d])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not report its metrics. Run `ringway status`."
      - alert: RingwayMajorityLost
        expr: max by (job) (ringway_store_available) == 0 and max by (job) (ringway_store_expected) == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No node can reach the store. Run `ringway status`, and bring voters back."
      - alert: RingwayStoreDegraded
        expr: max by (job) (ringway_store_degraded) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The store is short of a working voter, or a disk is low or slow. Run `ringway status`."
      - alert: RingwayTwoStores
        expr: max by (job) (ringway_store_conflict) == 1
        labels: { severity: critical }
        annotations:
          summary: "Two stores share this cluster's name, so its data may be split. Run `ringway status`."
      - alert: RingwayIdempotencyOverBudget
        expr: max by (job, route) (rate(ringway_idempotency_keys_refused_total[5m]) + rate(ringway_idempotency_replies_not_kept_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.route }} drops replies or refuses new keys. Run `ringway idempotency list`."
      - alert: RingwayQueueGrowing
        expr: max by (job, queue) (deriv(ringway_queue_depth[10m])) > 0 and max by (job, queue) (ringway_queue_oldest_age_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} is falling behind. Run `ringway queue show`."
      - alert: RingwayQueueNearlyFull
        expr: max by (job, queue) (ringway_queue_size_bytes / ringway_queue_limit_bytes) > 0.8
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.queue }} will soon refuse events."
      - alert: RingwayQueueHeldLong
        expr: max by (job, queue, kind) (ringway_queue_holds) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has had a {{ $labels.kind }} hold for half an hour."
      - alert: RingwayDeadLetters
        expr: max by (job, queue) (ringway_queue_dead_letters) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has dead letters. Run `ringway queue dead-letters`."
      - alert: RingwaySagaStuck
        expr: max by (job) (ringway_sagas{state="stuck"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A saga is half undone. Run `ringway saga list --state stuck`."
      - alert: RingwayDiskLow
        expr: ringway_store_disk_free_bytes < 2 * 2^30 or predict_linear(ringway_store_disk_free_bytes[1h], 4 * 3600) < 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is running out of disk, and the store would then refuse new data."
