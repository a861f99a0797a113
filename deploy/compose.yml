# The relay alone, for a MySQL that you already run. docs/deploy.md says how to fill ./config and ./secrets.

name: outbox-relay

services:
  relay:
    image: outbox-relay:0.2.0
    build:
      context: ..
    restart: unless-stopped
    # Longer than dispatch.drain (20 s).
    stop_grace_period: 30s
    environment:
      OUTBOX_RELAY_DATABASE__URL_FILE: /run/secrets/database-url
      GOOGLE_APPLICATION_CREDENTIALS: /run/secrets/service-account.json
      OUTBOX_RELAY_HTTP__LISTEN: 0.0.0.0:9464
      OUTBOX_RELAY_LOG__FORMAT: json
    volumes:
      - ./config:/etc/outbox-relay:ro
      - ./secrets:/run/secrets:ro
    ports:
      # The listener asks for no password. Set RELAY_BIND to a private address to reach it from other hosts.
      - ${RELAY_BIND:-127.0.0.1}:9464:9464
    extra_hosts:
      # The name for a MySQL on the Docker host.
      - host.docker.internal:host-gateway
    healthcheck:
      test: [CMD, outbox-relay, health]
      interval: 10s
      timeout: 5s
      start_period: 30s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local
