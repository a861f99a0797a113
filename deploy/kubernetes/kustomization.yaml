# Expects the ConfigMap and the Secret named outbox-relay: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: outbox-relay
    includeSelectors: true
images:
  # Add `newName` with the place that you pushed the image to.
  - name: outbox-relay
    newTag: 0.2.0
