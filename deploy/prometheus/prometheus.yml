global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each outbox table, with all of its relays. The rules expect the name to start like this.
  - job_name: outbox-relay
    static_configs:
      - targets: ["relay:9464"]
