# Cases for `promtool test rules`. Each lists the alerts that fire after ten minutes.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: a cluster with no store is quiet
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="1"}', values: 1x10 }
      - { series: 'ringway_ring_members{job="a",instance="1"}', values: 1x10 }
      - { series: 'ringway_store_available{job="a",instance="1"}', values: 0x10 }
      - { series: 'ringway_store_expected{job="a",instance="1"}', values: 0x10 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, job) (ALERTS{alertstate="firing"})', eval_time: 10m, exp_samples: [] }
  - name: a store that no node reaches
    interval: 1m
    input_series:
      - { series: 'ringway_ring_members{job="a",instance="1"}', values: 1x10 }
      - { series: 'ringway_store_available{job="a",instance="1"}', values: 0x10 }
      - { series: 'ringway_store_expected{job="a",instance="1"}', values: 1x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="RingwayMajorityLost",job="a"}', value: 1 }]
  - name: every node of one cluster goes down, beside a cluster that runs
    interval: 1m
    input_series:
      - { series: 'up{job="a",instance="1"}', values: 1 1 0x8 }
      - { series: 'ringway_ring_members{job="a",instance="1"}', values: 1 1 stale }
      - { series: 'ringway_ring_members{job="b",instance="2"}', values: 1x10 }
      - { series: 'up{job="not-ringway",instance="3"}', values: 0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="RingwayDown",job="a"}', value: 1 }
          - { labels: '{alertname="RingwayNodeDown",job="a"}', value: 1 }
  - name: no node has ever reported
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="RingwayDown"}', value: 1 }]
