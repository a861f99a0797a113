# Everything on one machine, for a look around: `docker compose up --build`. Not for production, where
# deploy/compose.yml runs the relay alone. `docker compose --profile '*' down --volumes` removes it all.
#
#   status page  http://127.0.0.1:9464    Prometheus  http://127.0.0.1:9090    Grafana  http://127.0.0.1:3000

name: outbox-relay-demo

x-broker-relay: &broker-relay
  build:
    context: .
  entrypoint: [sh, -c, outbox-relay migrate && exec outbox-relay run]
  volumes:
    - ./config:/etc/outbox-relay:ro
  stop_grace_period: 30s
  depends_on:
    mysql:
      condition: service_healthy

services:
  mysql:
    image: mysql:8.4
    environment:
      MYSQL_ROOT_PASSWORD: demo
      MYSQL_DATABASE: rental
    volumes:
      - ./testkit/rental-schema.sql:/docker-entrypoint-initdb.d/1-schema.sql:ro
      - ./deploy/demo/setup.sql:/docker-entrypoint-initdb.d/2-setup.sql:ro
    healthcheck:
      # Over TCP, which the image opens only after it has run those files.
      test: [CMD, mysqladmin, ping, --host=127.0.0.1, --password=demo]
      interval: 2s
      retries: 90

  fake-fcm:
    build:
      context: .
      target: fake-fcm
    command: [--listen, "0.0.0.0:8080", --public-url, "http://fake-fcm:8080", --key-file, /keys/service-account.json]
    volumes:
      - keys:/keys
    healthcheck:
      test: [CMD, test, -s, /keys/service-account.json]
      interval: 1s
      retries: 30

  relay:
    build:
      context: .
    environment:
      OUTBOX_RELAY_CONFIG: /etc/outbox-relay/rental.toml
      OUTBOX_RELAY_DATABASE__URL: mysql://relay:demo@mysql:3306/rental
      OUTBOX_RELAY_FCM__ENDPOINT: http://fake-fcm:8080
      OUTBOX_RELAY_FCM__CREDENTIALS_FILE: /keys/service-account.json
    volumes:
      - ./config:/etc/outbox-relay:ro
      - keys:/keys:ro
    ports:
      - 127.0.0.1:9464:9464
    stop_grace_period: 30s
    depends_on:
      mysql:
        condition: service_healthy
      fake-fcm:
        condition: service_healthy
        # The fake makes a new key at every start.
        restart: true

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/outbox-relay.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports:
      - 127.0.0.1:3000:3000

  # `--profile kafka` adds a broker, and a relay for the table to_kafka.outbox.
  kafka:
    profiles: [kafka]
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1

  relay-to-kafka:
    <<: *broker-relay
    profiles: [kafka]
    environment:
      OUTBOX_RELAY_CONFIG: /etc/outbox-relay/kafka.toml
      OUTBOX_RELAY_DATABASE__URL: mysql://relay:demo@mysql:3306/to_kafka
      OUTBOX_RELAY_KAFKA__DEFAULT__BROKERS: kafka:9092
    ports:
      - 127.0.0.1:9466:9464

  # `--profile rabbitmq` adds a broker, and a relay for the table to_rabbitmq.outbox.
  rabbitmq:
    profiles: [rabbitmq]
    image: rabbitmq:4.2-management
    environment:
      RABBITMQ_DEFAULT_USER: demo
      RABBITMQ_DEFAULT_PASS: demo
    ports:
      - 127.0.0.1:15672:15672

  relay-to-rabbitmq:
    <<: *broker-relay
    profiles: [rabbitmq]
    environment:
      OUTBOX_RELAY_CONFIG: /etc/outbox-relay/rabbitmq.toml
      OUTBOX_RELAY_DATABASE__URL: mysql://relay:demo@mysql:3306/to_rabbitmq
      OUTBOX_RELAY_AMQP__DEFAULT__URL: amqp://demo:demo@rabbitmq:5672
    ports:
      - 127.0.0.1:9467:9464

volumes:
  # In memory, so that the key of an earlier run is gone.
  keys:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: uid=10001,gid=10001,size=1m
