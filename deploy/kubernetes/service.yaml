# Headless, so that Prometheus finds each relay by DNS.
apiVersion: v1
kind: Service
metadata:
  name: outbox-relay
spec:
  clusterIP: None
  # A relay that has lost MySQL is not ready, and that is when its metrics matter most.
  publishNotReadyAddresses: true
  ports:
    - name: http
      port: 9464
      targetPort: http
