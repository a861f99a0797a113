# Each alert has an entry in docs/runbook.md and cases in alerts.test.yml.
#
# A job is one outbox table with all of its relays. Every relay reports the same backlog, so backlog gauges
# take `max`; counters take `sum`. `increase()` extrapolates, so "at least 3" is written "> 2.5".

groups:
  - name: outbox-relay
    rules:
      # What a relay counts between its start and its first scrape, `increase()` never sees. That is
      # when rows expire after downtime, so a new relay's count is taken whole.
      - record: instance:outbox_relay_dispatch:increase10m
        expr: |
          (outbox_relay_dispatch_total > 0 and on (job, instance) time() - outbox_relay_start_time_seconds < 600)
          or increase(outbox_relay_dispatch_total[10m])

      # Outage failures that no row accounts for are those of an idle relay's checks.
      - record: destination:outbox_relay_failed_checks:increase10m
        expr: |
          sum by (job, destination) (increase(outbox_relay_failures_total{cause=~"TRANSPORT|TIMEOUT|UNAVAILABLE|INTERNAL"}[10m]))
          - sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome!="sent"}[10m]))

      - record: instance:outbox_relay_refusals:increase5m
        expr: increase(outbox_relay_failures_total{cause=~"CREDENTIALS|WRONG_URL"}[5m])

      - record: destination:outbox_relay_ended:increase10m
        expr: sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome=~"sent|failed"}[10m]))

      - record: destination:outbox_relay_ended:increase2h
        expr: sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome=~"sent|failed"}[2h]))

      # Dead and missing tokens are everyday failures, which nobody can mend.
      - record: destination:outbox_relay_unreachable:increase2h
        expr: sum by (job, destination) (increase(outbox_relay_failures_total{cause=~"UNREGISTERED|NO_TOKEN"}[2h]))

      - record: destination:outbox_relay_failed:increase2h
        expr: |
          sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome="failed"}[2h]))
          - destination:outbox_relay_unreachable:increase2h

      - record: destination:outbox_relay_failed:increase10m
        expr: |
          sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome="failed"}[10m]))
          - sum by (job, destination) (increase(outbox_relay_failures_total{cause=~"UNREGISTERED|NO_TOKEN"}[10m]))

      # Pages: messages are being lost, or soon will be.

      - alert: OutboxRelayDown
        expr: max by (job) (up{job=~"outbox-relay.*"}) == 0 or absent(up{job=~"outbox-relay.*"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No relay is running.
          runbook: docs/runbook.md#outboxrelaydown

      # A relay that lives for a scrape or two between its crashes is never down for long enough.
      - alert: OutboxRelayCrashLooping
        expr: changes(outbox_relay_start_time_seconds[15m]) > 2
        labels: {severity: page}
        annotations:
          summary: A relay has started three times or more in 15 minutes.
          runbook: docs/runbook.md#outboxrelaycrashlooping

      # Not `database_up`: a MySQL that answers may still refuse the poll, and then no other metric moves.
      - alert: OutboxRelayDatabaseDown
        expr: max by (job) (outbox_relay_ready) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: MySQL is away, read-only or refuses every relay's statements.
          runbook: docs/runbook.md#outboxrelaydatabasedown

      - alert: OutboxRelayRowsExpiring
        expr: sum by (job, destination) (instance:outbox_relay_dispatch:increase10m{outcome="expired"}) > 0
        labels: {severity: page}
        annotations:
          summary: Rows expired without being sent.
          runbook: docs/runbook.md#outboxrelayrowsexpiring

      - alert: OutboxRelayCredentialsFailing
        expr: |
          count by (job, destination) (
            outbox_relay_destination_paused == 1
            and on (job, instance, destination) instance:outbox_relay_refusals:increase5m > 0
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The destination refuses a relay's credentials or URL.
          runbook: docs/runbook.md#outboxrelaycredentialsfailing

      # A pause takes two failing rows, which a quiet outbox may need an hour for. Its checks tell sooner.
      - alert: OutboxRelayDestinationDown
        expr: |
          (
            min by (job, destination) (outbox_relay_destination_paused) == 1
            or destination:outbox_relay_failed_checks:increase10m > 1.5
            and sum by (job, destination) (instance:outbox_relay_dispatch:increase10m{outcome="sent"}) == 0
          )
          and on (job) max by (job) (outbox_relay_pending_rows) > 0
          unless on (job, destination) instance:outbox_relay_refusals:increase5m > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: No relay gets through to the destination, and rows are waiting.
          runbook: docs/runbook.md#outboxrelaydestinationdown

      # Such a row is tried at least every 30 s. `for` outlasts the window, so a single failure stays quiet.
      - alert: OutboxRelayConfigurationIncomplete
        expr: |
          sum by (job, cause) (increase(outbox_relay_failures_total{cause=~"NO_TEMPLATE|NO_DESTINATION|NO_TOPIC|UNROUTABLE|LOAD_FAILED"}[2m])) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Rows wait for a template, a destination, a topic, a queue or a working load query.
          runbook: docs/runbook.md#outboxrelayconfigurationincomplete

      - alert: OutboxRelayTimeZoneWrong
        expr: max by (job) (outbox_relay_held_rows) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Rows are held because their times are off by a whole zone offset.
          runbook: docs/runbook.md#outboxrelaytimezonewrong

      - alert: OutboxRelayRowsVanishing
        expr: max by (job) (increase(outbox_relay_vanished_rows_total[10m])) > 0
        labels: {severity: page}
        annotations:
          summary: The writer deletes rows in the transaction that inserts them.
          runbook: docs/runbook.md#outboxrelayrowsvanishing

      # The oldest row's age would not do: one row on its last retry is old too. No backoff step of the
      # shipped configurations lasts 13 minutes, but the slow lane's does.
      - alert: OutboxRelayStalled
        expr: |
          (
            max by (job) (outbox_relay_overdue_seconds > 120 and deriv(outbox_relay_overdue_seconds[3m]) > 0)
            or max by (job) (outbox_relay_pending_rows) > 0
            and sum by (job) (instance:outbox_relay_dispatch:increase10m) == 0
            unless max by (job) (outbox_relay_slow_lane_rows + outbox_relay_held_rows) > 0
            unless on (job) min by (job, destination) (outbox_relay_destination_paused) == 1
            unless on (job) outbox_relay_destination_paused_by_config == 1
          )
          and max by (job) (outbox_relay_database_up) == 1
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Rows are waiting, and no relay takes them.
          runbook: docs/runbook.md#outboxrelaystalled

      - alert: OutboxRelayFallingBehind
        expr: |
          max by (job) (outbox_relay_pending_rows - outbox_relay_slow_lane_rows) > 1000
          > 120 * sum by (job) (rate(outbox_relay_dispatch_total{outcome=~"sent|retry|failed"}[2m]))
          unless on (job) outbox_relay_destination_paused_by_config == 1
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The backlog is more than two minutes of work.
          runbook: docs/runbook.md#outboxrelayfallingbehind

      # The short window is quick on a busy outbox; the long one gathers enough rows on a quiet one.
      - alert: OutboxRelayMostRowsFailing
        expr: |
          destination:outbox_relay_failed:increase10m > 4.5 > 0.5 * destination:outbox_relay_ended:increase10m
          or destination:outbox_relay_failed:increase2h > 4.5 > 0.5 * destination:outbox_relay_ended:increase2h
        for: 2m
        labels: {severity: page}
        annotations:
          summary: More than half of the rows end as FAILED, dead tokens aside.
          runbook: docs/runbook.md#outboxrelaymostrowsfailing

      # Tickets: delivery goes on.

      - alert: OutboxRelaySomeRowsFailing
        expr: destination:outbox_relay_failed:increase2h > 2.5 > 0.01 * destination:outbox_relay_ended:increase2h
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: More than 1 % of the rows end as FAILED, dead tokens aside.
          runbook: docs/runbook.md#outboxrelaysomerowsfailing

      # Their rows are still being retried, so no other alert sees them yet. One such row may just be bad.
      - alert: OutboxRelayAttemptsFailing
        expr: |
          sum by (job, destination) (increase(outbox_relay_failures_total{cause=~"TRANSPORT|TIMEOUT|UNAVAILABLE|INTERNAL|CREDENTIALS|WRONG_URL|SENDER_ID_MISMATCH|THIRD_PARTY_AUTH_ERROR|QUOTA_EXCEEDED|RATE_LIMITED|REJECTED|NOT_LOADED"}[10m])) > 2.5
          > sum by (job, destination) (increase(outbox_relay_dispatch_total{outcome="sent"}[10m]))
          and on (job) max by (job) (outbox_relay_pending_rows) > 1
          unless on (job, destination) outbox_relay_destination_paused == 1
          unless on (job, destination) destination:outbox_relay_failed_checks:increase10m > 1.5
        for: 3m
        labels: {severity: ticket}
        annotations:
          summary: Most attempts fail, and rows are waiting.
          runbook: docs/runbook.md#outboxrelayattemptsfailing

      - alert: OutboxRelayRecipientsUnreachable
        expr: destination:outbox_relay_unreachable:increase2h > 7.5 > 0.75 * destination:outbox_relay_ended:increase2h
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: More than three quarters of the rows have a dead token or none.
          runbook: docs/runbook.md#outboxrelayrecipientsunreachable

      - alert: OutboxRelayReplicaDown
        expr: |
          group by (job, instance) (up{job=~"outbox-relay.*"} == 0 or outbox_relay_ready == 0)
          and on (job) outbox_relay_ready == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: One relay is down or cut off from MySQL. The others deliver.
          runbook: docs/runbook.md#outboxrelayreplicadown

      - alert: OutboxRelayDestinationPaused
        expr: outbox_relay_destination_paused == 1 or outbox_relay_destination_paused_by_config == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A relay has kept a destination paused for 15 minutes.
          runbook: docs/runbook.md#outboxrelaydestinationpaused

      - alert: OutboxRelayReloadFailed
        expr: outbox_relay_reload_failed == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A relay refused its new configuration, and runs on the old one.
          runbook: docs/runbook.md#outboxrelayreloadfailed

      - alert: OutboxRelayBinlogLost
        expr: outbox_relay_binlog_connected == 0 and outbox_relay_binlog_enabled == 1 and outbox_relay_ready == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A relay cannot read the binlog. Its poller delivers.
          runbook: docs/runbook.md#outboxrelaybinloglost

      - alert: OutboxRelayBinlogLagging
        expr: outbox_relay_replication_lag_seconds > 5 and outbox_relay_binlog_connected == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A relay's binlog stream is more than 5 s behind. Its poller delivers.
          runbook: docs/runbook.md#outboxrelaybinloglagging

      # A stream that lags for a moment misses a few rows, so only a large share tells.
      - alert: OutboxRelayBinlogMissingRows
        expr: |
          sum by (job) (increase(outbox_relay_binlog_missed_rows_total[2h])) > 2.5
          > 0.75 * sum by (job) (destination:outbox_relay_ended:increase2h)
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The binlog is connected, but the poller finds more than three quarters of the new rows.
          runbook: docs/runbook.md#outboxrelaybinlogmissingrows

      - alert: OutboxRelayRowsInSlowLane
        expr: max by (job) (outbox_relay_slow_lane_rows) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Rows have used up their quick retries and wait in the slow lane.
          runbook: docs/runbook.md#outboxrelayrowsinslowlane

      # One relay that finished its purge has cleaned the table for all.
      - alert: OutboxRelayPurgeIncomplete
        expr: min by (job) (outbox_relay_purge_incomplete) == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: The last purge failed or left rows that are past retention.
          runbook: docs/runbook.md#outboxrelaypurgeincomplete
