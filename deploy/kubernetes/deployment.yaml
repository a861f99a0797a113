apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-relay
spec:
  # Relays share the table through leases, with no leader. dispatch.rate_limit applies to each of them.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    spec:
      # Longer than dispatch.drain (20 s).
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      # This Service's links would be variables that start with OUTBOX_RELAY_, like the relay's settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: outbox-relay
      containers:
        - name: relay
          image: outbox-relay
          args: [run]
          env:
            - name: OUTBOX_RELAY_DATABASE__URL_FILE
              value: /run/secrets/outbox-relay/database-url
            - name: GOOGLE_APPLICATION_CREDENTIALS
              value: /run/secrets/outbox-relay/service-account.json
            - name: OUTBOX_RELAY_HTTP__LISTEN
              value: 0.0.0.0:9464
            - name: OUTBOX_RELAY_LOG__FORMAT
              value: json
          ports:
            - name: http
              containerPort: 9464
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          # /healthz stays 200 while MySQL or a destination is away: a restart would not help.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # Holds a rollout back until the new relay has reached MySQL.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/outbox-relay, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/outbox-relay, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: outbox-relay
        - name: secrets
          secret:
            secretName: outbox-relay
            defaultMode: 0440
