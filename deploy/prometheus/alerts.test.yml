# Run with: promtool test rules deploy/prometheus/alerts.test.yml
#
# Series have one sample a minute. Each case lists everything that fires, so a stray alert fails it too.

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: five pushes an hour, with a dead token, a failed row and a restart, raise nothing
    interval: 1m
    input_series:
      - &running
        series: up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: 0x59 3590x70
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x11 1x11 2x11 3x11 4x11 0x11 1x11 2x11 3x11 4x11 5x11
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x19 1x19 2x19 0x70
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0x19 1x39 0x70
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: 0x130
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x130
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x11 1 0x120
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: &firing 'count by (alertname, severity) (ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 55m, exp_samples: []}
      - {expr: *firing, eval_time: 65m, exp_samples: []}
      - {expr: *firing, eval_time: 2h, exp_samples: []}

  - name: thousands a second on two relays, with retries, dead tokens and a restart, raise nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+150000x60
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="b", destination="fcm", outcome="sent"}
        values: 0+150000x29 0+150000x30
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 0+30000x60
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0+9000x60
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0+8900x60
      - series: outbox_relay_binlog_missed_rows_total{job="outbox-relay", instance="a"}
        values: 0+100000x60
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 400000x60
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="b"}
        values: 400000x60
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="b"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="b"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="b"}
        values: 1x240
      - series: outbox_relay_ready{job="outbox-relay", instance="b"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 33m, exp_samples: []}
      - {expr: *firing, eval_time: 1h, exp_samples: []}

  - name: no relay pages, and a short restart does not
    interval: 1m
    input_series:
      - series: up{job="outbox-relay", instance="a"}
        values: 1x4 0 1x4 0x10
      - series: up{job="outbox-relay", instance="b"}
        values: 1x4 0 1x4 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 13m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDown", severity="page"}', value: 1}

  - name: relays that vanish from service discovery page
    interval: 1m
    input_series:
      - series: up{job="outbox-relay", instance="a"}
        values: 1x4 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDown", severity="page"}', value: 1}

  - name: one relay of three down and one cut off from MySQL are tickets
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x30
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x30
      - series: up{job="outbox-relay", instance="b"}
        values: 0x30
      - series: up{job="outbox-relay", instance="c"}
        values: 1x30
      - series: outbox_relay_database_up{job="outbox-relay", instance="c"}
        values: 1x9 0x20
      - series: outbox_relay_ready{job="outbox-relay", instance="c"}
        values: 1x9 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="OutboxRelayReplicaDown", severity="ticket"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayReplicaDown", severity="ticket"}', value: 2}

  - name: MySQL away pages once, not also as a lost binlog or a stall
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x3 3x26
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x4 0x25
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x4 0x25
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 7x30
      - series: outbox_relay_binlog_enabled{job="outbox-relay", instance="a"}
        values: 1x30
      - series: outbox_relay_binlog_connected{job="outbox-relay", instance="a"}
        values: 1x4 0x25
      - series: outbox_relay_replication_lag_seconds{job="outbox-relay", instance="a"}
        values: 0x4 0+60x25
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDatabaseDown", severity="page"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDatabaseDown", severity="page"}', value: 1}

  - name: a MySQL that answers but refuses the poll pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x10
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x4 0x5
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDatabaseDown", severity="page"}', value: 1}

  - name: one expired row pages, and the page ends
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: 0x60
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: 0x19 1x40
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsExpiring", severity="page"}', value: 1}
      - {expr: *firing, eval_time: 31m, exp_samples: []}

  - name: one expired row among millions pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+300000x30
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: 0x30
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="b", destination="fcm", outcome="expired"}
        values: 0x19 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsExpiring", severity="page"}', value: 1}

  - name: rows that a new pod expires before its first scrape page
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="b"}
        values: _x20 1190x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="b", destination="fcm", outcome="expired"}
        values: _x20 4x20
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsExpiring", severity="page"}', value: 1}
      - {expr: *firing, eval_time: 31m, exp_samples: []}

  - name: a restart that expires as many rows as the last process did pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: 0x29 1790x30
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: 1x60
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsExpiring", severity="page"}', value: 1}
      - {expr: *firing, eval_time: 41m, exp_samples: []}

  - name: old expiries page neither after a gap in scraping nor after a restart
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: 0x49 2990x25
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: 5x19 stale _x14 5x14 0x25
    promql_expr_test:
      - {expr: *firing, eval_time: 36m, exp_samples: []}
      - {expr: *firing, eval_time: 44m, exp_samples: []}
      - {expr: *firing, eval_time: 51m, exp_samples: []}

  - name: old expiries do not page when Prometheus first meets a relay
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: _x30 0x10
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="expired"}
        values: _x30 5x10
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: a key that fails on an idle relay pages until it works again
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x19 1x14 0x10
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="CREDENTIALS"}
        values: 0x19 1x2 2x2 3x2 4x2 5x12
    promql_expr_test:
      - {expr: *firing, eval_time: 21m, exp_samples: []}
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="OutboxRelayCredentialsFailing", severity="page"}', value: 1}
      - expr: *firing
        eval_time: 34m
        exp_samples:
          - {labels: '{alertname="OutboxRelayCredentialsFailing", severity="page"}', value: 1}
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: a bad key on one new pod pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x30
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="b", destination="fcm"}
        values: _x20 1x10
      - series: outbox_relay_failures_total{job="outbox-relay", instance="b", destination="fcm", cause="CREDENTIALS"}
        values: _x20 1+4x10
    promql_expr_test:
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="OutboxRelayCredentialsFailing", severity="page"}', value: 1}

  - name: a failing key with rows waiting pages once
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x4 1x10
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="CREDENTIALS"}
        values: 0x4 2+2x10
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 9x15
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x4 2x10
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="OutboxRelayCredentialsFailing", severity="page"}', value: 1}

  - name: one refused request that pauses nothing raises nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x20
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="CREDENTIALS"}
        values: 0x4 1x15
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a destination that is down for every relay pages while rows wait
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 0x4 1x10
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="b", destination="fcm"}
        values: 0x4 1x10
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x4 1x10
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDestinationDown", severity="page"}', value: 1}

  - name: an outage at five an hour pauses nothing, and pages before the row has failed
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 3x40
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 0x19 2x1 3x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x26 1x13
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x19 1x6 0x13
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="TRANSPORT"}
        values: 0x11 1x2 2x2 3x1 5 6 7x1 8x2 10x2 11x10
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDestinationDown", severity="page"}', value: 1}

  - name: one row that fails every try while the checks pass raises nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 3x40
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 0x19 2x1 3x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x26 1x13
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x19 1x6 0x13
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNAVAILABLE"}
        values: 0x19 2x1 3x4 4x13
    promql_expr_test:
      - {expr: *firing, eval_time: 23m, exp_samples: []}
      - {expr: *firing, eval_time: 26m, exp_samples: []}
      - {expr: *firing, eval_time: 31m, exp_samples: []}

  - name: a destination that one relay has paused is a ticket
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 1x20
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="b", destination="fcm"}
        values: 0x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 50x20
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDestinationPaused", severity="ticket"}', value: 1}

  - name: a paused destination with nothing to send is a ticket
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_destination_paused{job="outbox-relay", instance="a", destination="fcm"}
        values: 1x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x20
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDestinationPaused", severity="ticket"}', value: 1}

  - name: one row with no template pages while two relays take turns at it
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="NO_TEMPLATE"}
        values: 0x4 2 2 4 4 6 6x10
      - series: outbox_relay_failures_total{job="outbox-relay", instance="b", destination="fcm", cause="NO_TEMPLATE"}
        values: 0x5 2 2 4 4 6x10
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="OutboxRelayConfigurationIncomplete", severity="page"}', value: 1}
      - {expr: *firing, eval_time: 13m, exp_samples: []}

  - name: a load query that fails once raises nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="LOAD_FAILED"}
        values: 0x4 500x10
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - {expr: *firing, eval_time: 9m, exp_samples: []}

  - name: one held row pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x4 1x5
      - series: outbox_relay_held_rows{job="outbox-relay", instance="b"}
        values: 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="OutboxRelayTimeZoneWrong", severity="page"}', value: 1}

  - name: one row that no relay takes pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 3x40
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x19 1x20
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 22m, exp_samples: []}
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="OutboxRelayStalled", severity="page"}', value: 1}

  - name: one row on a twelve-minute backoff step is no stall
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 0x19 1x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x31 1x8
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x19 1x11 0x8
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 31m, exp_samples: []}
      - {expr: *firing, eval_time: 33m, exp_samples: []}

  - name: a retry that a new pod schedules before its first scrape is no stall
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="b"}
        values: _x20 1190x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="b", destination="fcm", outcome="retry"}
        values: _x20 1x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="b"}
        values: _x20 1x9 0x10
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="b"}
        values: _x20 0x20
      - series: outbox_relay_held_rows{job="outbox-relay", instance="b"}
        values: _x20 0x20
      - series: outbox_relay_database_up{job="outbox-relay", instance="b"}
        values: _x20 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 29m, exp_samples: []}

  - name: rows in the slow lane are a ticket, not a stall or a backlog
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 9x30
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 5000x30
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 5000x30
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsInSlowLane", severity="ticket"}', value: 1}

  - name: a backlog that outgrows two relays pages
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+60000x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="b", destination="fcm", outcome="sent"}
        values: 0+60000x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x4 0+100000x15
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="b"}
        values: 0x4 0+100000x15
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="b"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="b"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="b"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="OutboxRelayFallingBehind", severity="page"}', value: 1}

  - name: a burst that drains in a few minutes raises nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x4 0+300000x4 1200000x10
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x4 1200000-300000x4 0x10
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - {expr: *firing, eval_time: 9m, exp_samples: []}

  - name: every row failing pages within minutes at thousands a second
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+200000x119 23800000x20
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x119 200000+200000x20
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0x140
    promql_expr_test:
      - {expr: *firing, eval_time: 119m, exp_samples: []}
      - expr: *firing
        eval_time: 128m
        exp_samples:
          - {labels: '{alertname="OutboxRelayMostRowsFailing", severity="page"}', value: 1}

  - name: every row failing is a ticket, then a page, at five an hour
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x80
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x11 1x11 2x11 3x11 4x11 5x11 6x11
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0x80
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - expr: *firing
        eval_time: 47m
        exp_samples:
          - {labels: '{alertname="OutboxRelaySomeRowsFailing", severity="ticket"}', value: 1}
      - expr: *firing
        eval_time: 63m
        exp_samples:
          - {labels: '{alertname="OutboxRelaySomeRowsFailing", severity="ticket"}', value: 1}
          - {labels: '{alertname="OutboxRelayMostRowsFailing", severity="page"}', value: 1}

  - name: one row in twenty failing is a ticket, through a restart
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+190000x14 0+190000x15
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0+10000x14 0+10000x15
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="OutboxRelaySomeRowsFailing", severity="ticket"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelaySomeRowsFailing", severity="ticket"}', value: 1}

  - name: nothing but dead tokens is a ticket at five an hour
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x120
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="failed"}
        values: 0x11 1x11 2x11 3x11 4x11 5x11 6x11 7x11 8x11 9x11
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="UNREGISTERED"}
        values: 0x11 1x11 2x11 3x11 4x11 5x11 6x11 7x11 8x11 9x11
    promql_expr_test:
      - {expr: *firing, eval_time: 1h, exp_samples: []}
      - expr: *firing
        eval_time: 110m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRecipientsUnreachable", severity="ticket"}', value: 1}

  - name: a lost binlog with a working poller is a ticket
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+1000x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 5x20
      - series: outbox_relay_slow_lane_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_held_rows{job="outbox-relay", instance="a"}
        values: 0x240
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_binlog_enabled{job="outbox-relay", instance="a"}
        values: 1x20
      - series: outbox_relay_binlog_connected{job="outbox-relay", instance="a"}
        values: 1x4 0x15
      - series: outbox_relay_replication_lag_seconds{job="outbox-relay", instance="a"}
        values: 0x4 0+60x15
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayBinlogLost", severity="ticket"}', value: 1}

  - name: a binlog that is turned off raises nothing
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x20
      - series: outbox_relay_ready{job="outbox-relay", instance="a"}
        values: 1x20
      - series: outbox_relay_binlog_enabled{job="outbox-relay", instance="a"}
        values: 0x20
      - series: outbox_relay_binlog_connected{job="outbox-relay", instance="a"}
        values: 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: lasting lag is a ticket, and a spike is not
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_binlog_connected{job="outbox-relay", instance="a"}
        values: 1x30
      - series: outbox_relay_replication_lag_seconds{job="outbox-relay", instance="a"}
        values: 0 0 40 90 0x5 20x20
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OutboxRelayBinlogLagging", severity="ticket"}', value: 1}

  - name: a binlog that misses every row is a ticket at five an hour
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0x11 1x11 2x11 3x11 4x11
      - series: outbox_relay_binlog_missed_rows_total{job="outbox-relay", instance="a"}
        values: 0x11 1x11 2x11 3x11 4x11
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - expr: *firing
        eval_time: 47m
        exp_samples:
          - {labels: '{alertname="OutboxRelayBinlogMissingRows", severity="ticket"}', value: 1}

  - name: a purge that every relay left unfinished is a ticket
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_purge_incomplete{job="outbox-relay", instance="a"}
        values: 1x80
      - series: outbox_relay_purge_incomplete{job="outbox-relay", instance="b"}
        values: 0x39 1x40
    promql_expr_test:
      - {expr: *firing, eval_time: 39m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="OutboxRelayPurgeIncomplete", severity="ticket"}', value: 1}

  - name: rows that their writer deletes at once are a page
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_vanished_rows_total{job="outbox-relay", instance="a"}
        values: 0x10 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="OutboxRelayRowsVanishing", severity="page"}', value: 1}

  - name: a relay that starts again and again pages, although every scrape finds it up
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_start_time_seconds{job="outbox-relay", instance="a"}
        values: 0x19 1190+60x20
    promql_expr_test:
      - {expr: *firing, eval_time: 21m, exp_samples: []}
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="OutboxRelayCrashLooping", severity="page"}', value: 1}

  - name: locked rows page while others are sent and another destination is paused, but not once they are being worked off
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 0+100x60
      - series: outbox_relay_overdue_seconds{job="outbox-relay", instance="a"}
        values: 0x9 60+60x15 900-30x30
      - series: outbox_relay_database_up{job="outbox-relay", instance="a"}
        values: 1x240
      - series: outbox_relay_destination_paused_by_config{job="outbox-relay", instance="a", destination="partner"}
        values: 0x19 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutboxRelayStalled", severity="page"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OutboxRelayStalled", severity="page"}', value: 1}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="OutboxRelayDestinationPaused", severity="ticket"}', value: 1}

  - name: pushes that all wait for a retry, and a refused reload, open tickets
    interval: 1m
    input_series:
      - *running
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="sent"}
        values: 5x40
      - series: outbox_relay_dispatch_total{job="outbox-relay", instance="a", destination="fcm", outcome="retry"}
        values: 0x19 4+4x20
      - series: outbox_relay_failures_total{job="outbox-relay", instance="a", destination="fcm", cause="THIRD_PARTY_AUTH_ERROR"}
        values: 0x19 4+4x20
      - series: outbox_relay_pending_rows{job="outbox-relay", instance="a"}
        values: 0x19 4x20
      - series: outbox_relay_reload_failed{job="outbox-relay", instance="a"}
        values: 0x19 1x20
    promql_expr_test:
      - {expr: *firing, eval_time: 22m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OutboxRelayAttemptsFailing", severity="ticket"}', value: 1}
          - {labels: '{alertname="OutboxRelayReloadFailed", severity="ticket"}', value: 1}
