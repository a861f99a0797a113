FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin outbox-relay

FROM debian:bookworm-slim AS base
# Kafka's client uses OpenSSL.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001

# The stand-in for FCM, for docker-compose.yml only.
FROM build AS build-fake-fcm
RUN cargo build --release --locked --workspace --bin fake-fcm

FROM base AS fake-fcm
COPY --from=build-fake-fcm /src/target/release/fake-fcm /usr/local/bin/
ENTRYPOINT ["fake-fcm"]

FROM base AS relay
COPY --from=build /src/target/release/outbox-relay /usr/local/bin/
# The default, 127.0.0.1, cannot be reached from outside a container.
ENV OUTBOX_RELAY_HTTP__LISTEN=0.0.0.0:9464
EXPOSE 9464
# Mount the folder with the configuration and its templates here.
ENV OUTBOX_RELAY_CONFIG=/etc/outbox-relay/relay.toml
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["outbox-relay", "health"]
ENTRYPOINT ["outbox-relay"]
CMD ["run"]
