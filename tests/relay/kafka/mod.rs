//! Kafka, as librdkafka's mock cluster. `real` has the tests that need Apache Kafka itself.

mod real;

use std::time::Duration;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::json;
use testkit::{MockKafka, Record};

use crate::outbox::{Outbox, refusal};

/// The row's recipient is its topic.
const WITH_TOPICS: &str =
    "SELECT id, kind, headers, recipient AS topic, NULLIF(payload, 'NULL') AS payload FROM outbox WHERE id IN (:ids)";

fn numbers(records: &[Record]) -> Vec<usize> {
    records.iter().map(|record| record.value.as_ref().unwrap().trim().parse().unwrap()).collect()
}

#[tokio::test]
async fn a_record_has_the_rows_topic_key_headers_and_payload_and_preview_shows_them() {
    let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox", "orders"]));
    let command =
        outbox.relay_to_kafka(&kafka.brokers()).set("message.load", WITH_TOPICS).set("message.unique_ids", false);
    let _relay = command.start().await;

    outbox
        .insert(r#"payload = '한글', kind = 'paid', ordering_key = 'k', headers = '{"trace": "t", "id": "forged"}'"#)
        .await;
    outbox.insert("payload = 'NULL', ordering_key = 'k', recipient = 'orders'").await;
    let bad = outbox.insert("payload = '', recipient = 'no topic'").await;

    assert!(outbox.wait_for_status(bad, "FAILED").await.last_error.contains("is no topic"));
    outbox.wait_for_count("status = 'SENT'", 2).await;
    let ([first], [tombstone]) = (&kafka.records("outbox")[..], &kafka.records("orders")[..]) else { panic!() };
    assert_eq!((first.key.as_deref(), first.value.as_deref()), (Some("k"), Some("한글")));
    assert_eq!(json!(first.headers), json!([["trace", "t"], ["id", "1"], ["outbox-kind", "paid"]]));
    assert_eq!((tombstone.key.as_deref(), &tombstone.value), (Some("k"), &None));
    let preview = command.output(&["preview", "2", "--json"]).await.expect_success().json();
    let expected = json!({
        "destination": "default", "message_id": "2", "topic": "orders", "key": "k", "headers": {"id": "2"}, "body": null, "json": null
    });
    assert_eq!(preview, expected);
}

#[tokio::test]
async fn a_hot_key_goes_in_order_and_in_batches_with_a_hold_or_without() {
    const ROWS: usize = 1500;
    for hold in ["50ms", "0"] {
        let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
        kafka.0.broker_round_trip_time(1, Duration::from_millis(10)).unwrap();
        let relay = outbox.relay_to_kafka(&kafka.brokers()).set("dispatch.hold", hold).start().await;

        outbox.insert_many(ROWS, "payload, ordering_key", "n, 'hot'").await;

        outbox.wait_for_count("status = 'SENT' AND retry_count = 0", ROWS).await;
        assert_eq!(numbers(&kafka.records("outbox")), Vec::from_iter(0..ROWS));
        let requests = relay.metric("request_duration_seconds_count", &[]).await;
        assert!(requests < ROWS as f64 / 10.0, "{requests} requests");
    }
}

#[tokio::test]
async fn a_refused_batch_fails_no_row_and_spends_no_retry() {
    use RDKafkaRespErr::*;
    for refusal in [RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, RD_KAFKA_RESP_ERR_POLICY_VIOLATION] {
        let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
        let _relay = outbox.relay_to_kafka(&kafka.brokers()).start().await;
        outbox.wait_for_status(outbox.insert("payload = '0', ordering_key = 'hot'").await, "SENT").await;
        kafka.0.request_errors(RDKafkaApiKey::Produce, &[refusal]);

        outbox.insert_many(50, "payload, ordering_key", "n + 1, 'hot'").await;

        outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 51).await;
        assert_eq!(numbers(&kafka.records("outbox")), Vec::from_iter(0..51));
    }
}

/// The mock, like a broker that does not know the producer yet, takes any first sequence number.
#[tokio::test]
async fn no_record_is_lost_or_overtaken_when_a_new_clients_first_request_fails() {
    let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
    let _relay = outbox.relay_to_kafka(&kafka.brokers()).set("kafka.default.properties.batch_size", 200).start().await;
    outbox.wait_for_status(outbox.insert("payload = '0', ordering_key = 'hot'").await, "SENT").await;
    kafka.0.broker_round_trip_time(1, std::time::Duration::from_millis(20)).unwrap();
    kafka.0.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS]);

    outbox.insert_many(50, "payload, ordering_key", "n + 1, 'hot'").await;

    outbox.wait_for_count("status = 'SENT'", 51).await;
    assert_eq!(numbers(&kafka.records("outbox")), Vec::from_iter(0..51));
}

#[tokio::test]
async fn an_outage_spends_no_retry_and_a_record_that_timed_out_never_goes_later() {
    let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
    let _relay = outbox.relay_to_kafka(&kafka.brokers()).set("dispatch.timeout", "3s").start().await;
    outbox.wait_for_status(outbox.insert("payload = '0', ordering_key = 'hot'").await, "SENT").await;
    kafka.0.broker_down(1).unwrap();

    outbox.insert_many(20, "payload, ordering_key", "n + 1, 'hot'").await;
    outbox.wait_for_error(2, "TRANSPORT").await;
    kafka.0.broker_up(1).unwrap();

    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 21).await;
    assert_eq!(numbers(&kafka.records("outbox")), Vec::from_iter(0..21));
}

#[tokio::test]
async fn a_setting_that_is_wrong_or_would_break_a_guarantee_stops_the_start() {
    let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
    let command = || outbox.relay_to_kafka(&kafka.brokers()).set("kafka.default.properties.sasl_password", "hidden");
    let with = |name: &str, value: &str| command().set(&format!("kafka.default.properties.{name}"), value);
    for (command, reason) in [
        (with("acks", "1"), "before every replica"),
        (with("topic.request.required.acks", "0"), "before every replica"),
        (with("enable_idempotence", "false"), "double and reorder"),
        (with("partitioner", "random"), "Java's producer"),
        (with("message_send_max_retries", "3"), "overtaken"),
        (with("transactional_id", "t"), "no Kafka transaction"),
        (with("delivery_timeout_ms", "0"), "dispatch.timeout"),
        (with("max_in_flight", "6"), "max.in.flight"),
        (with("sasl_pasword", "hidden"), "sasl.pasword"),
        (with("security_protocol", "hidden"), "security.protocol"),
        (command().unset("kafka.default.brokers"), "brokers is not set"),
        (command().set("kafka.default.topic", "a/b"), "a topic's name"),
    ] {
        let error = refusal(&command).await;
        assert!(error.contains(reason) && !error.contains("hidden"), "{error}");
    }
}

#[tokio::test]
async fn settings_may_be_written_in_each_of_tomls_ways() {
    let (outbox, kafka) = (Outbox::new().await, MockKafka::with_topics(&["outbox"]));
    let text = "[database]\ntime_zone = 'UTC'\n[kafka.default]\ntopic = 'outbox'\n[kafka.default.properties]\n\
                acks = 'ALL'\nlinger.ms = 0.5\n'socket.keepalive.enable' = true\ncompression.type = 'no such codec'";
    let command = outbox.relay_to_kafka(&kafka.brokers()).config(outbox.write_file("kafka.toml", text));
    for (count, codec) in (1..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let _relay = command.clone().set("kafka.default.properties.compression_type", codec).start().await;
        outbox.wait_for_status(outbox.insert("payload = LPAD(7, 999, ' ')").await, "SENT").await;
        assert_eq!(numbers(&kafka.records("outbox")), vec![7; count]);
    }
}

#[tokio::test]
async fn a_table_for_debeziums_router_is_adopted_with_that_routers_topic_key_id_and_value() {
    let outbox = Outbox::without_table(&testkit::Mysql::shared().await).await;
    let table = r#"CREATE TABLE events (id CHAR(36) PRIMARY KEY, aggregatetype VARCHAR(255), aggregateid VARCHAR(255),
                                       type VARCHAR(255), payload JSON);
                   INSERT INTO events VALUES ('u-1', 'order', '17', 'Paid', JSON_OBJECT('a', 'b " c\\', 'n', JSON_ARRAY(1, 2)))"#;
    outbox.db.execute(table).await;
    let kafka = MockKafka::with_topics(&["outbox.event.order"]);
    let config = outbox.write_file("placeholder", "").with_file_name("relay.toml");
    let command = outbox.relay_to_kafka(&kafka.brokers()).config(config);
    command.output(&["adopt", "events", "--apply", "--pending", "TRUE"]).await.expect_success();

    command.start().await.wait_for_log("outcome=sent").await;

    let record = &kafka.records("outbox.event.order")[0];
    assert_eq!((record.key.as_deref(), record.header("id")), (Some("17"), Some("u-1")));
    if !outbox.db.server().is_mariadb() {
        assert_eq!(record.value.as_deref(), Some(r#"{"a":"b \" c\\","n":[1,2]}"#));
    }
}
