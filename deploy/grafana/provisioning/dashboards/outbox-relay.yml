apiVersion: 1
providers:
  - name: outbox-relay
    type: file
    options:
      path: /etc/grafana/dashboards
