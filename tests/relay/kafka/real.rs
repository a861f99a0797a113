//! Apache Kafka itself, read back with Java's consumer.

use futures_util::FutureExt;
use testkit::{Kafka, RelayCommand};

use super::{WITH_TOPICS, numbers};
use crate::outbox::Outbox;

/// A broker takes seconds to start, so these share one.
#[tokio::test]
#[ignore = "needs Java and Maven; see .ci/run"]
async fn keys_limits_topics_and_logins_work_on_a_real_broker() {
    let kafka = Kafka::start(1).await;
    let cases = [
        keys_land_where_javas_producer_puts_them(&kafka).boxed_local(),
        a_record_that_is_too_large_fails_alone_and_its_key_keeps_its_order(&kafka).boxed_local(),
        a_missing_or_denied_topic_holds_up_no_other(&kafka).boxed_local(),
        each_login_works_and_a_wrong_one_is_named_without_its_secret(&kafka).boxed_local(),
    ];
    for case in cases {
        case.await;
    }
}

fn logging_in(outbox: &Outbox, kafka: &Kafka, mechanism: &str) -> RelayCommand {
    let properties = [
        ("security_protocol", "SASL_SSL"),
        ("ssl_ca_location", &kafka.ca_file().display().to_string()),
        ("sasl_mechanism", mechanism),
        ("sasl_username", Kafka::USER),
        ("sasl_password", Kafka::PASSWORD),
    ];
    let set = |command: RelayCommand, (name, value)| command.set(&format!("kafka.default.properties.{name}"), value);
    properties.into_iter().fold(outbox.relay_to_kafka(&kafka.secure_broker()), set)
}

async fn keys_land_where_javas_producer_puts_them(kafka: &Kafka) {
    let outbox = Outbox::new().await;
    kafka.create_topic("outbox", 7, &[]).await;
    let command = outbox.relay_to_kafka(&kafka.brokers()).set("kafka.default.properties.compression_type", "zstd");
    let _relay = command.start().await;

    outbox.insert_many(500, "payload, ordering_key", "n, CONCAT(REPEAT('키', n % 3), n % 100)").await;

    outbox.wait_for_count("status = 'SENT'", 500).await;
    let records = kafka.records("outbox");
    assert_eq!(records.len(), 500);
    assert!(records.iter().all(|record| record.javas_partition == Some(record.partition)));
}

async fn a_record_that_is_too_large_fails_alone_and_its_key_keeps_its_order(kafka: &Kafka) {
    // The first limit lies below the relay's batches, and the second above them.
    for (topic, limit) in [("small", 2000), ("usual", 500_000)] {
        let outbox = Outbox::new().await;
        kafka.create_topic(topic, 1, &[("max.message.bytes", &limit.to_string())]).await;
        let _relay = outbox.relay_to_kafka(&kafka.brokers()).set("kafka.default.topic", topic).start().await;

        outbox
            .insert_many(600, "payload, ordering_key", &format!("LPAD(n, IF(n % 200 = 99, {limit}, 200), ' '), 'hot'"))
            .await;

        outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 597).await;
        assert_eq!(outbox.count("status = 'FAILED' AND last_error LIKE 'REJECTED%too large%'").await, 3);
        assert_eq!(numbers(&kafka.records(topic)), Vec::from_iter((0..600).filter(|n| n % 200 != 99)));
    }
}

async fn a_missing_or_denied_topic_holds_up_no_other(kafka: &Kafka) {
    let outbox = Outbox::new().await;
    for topic in ["open", "visible", "hidden"] {
        kafka.create_topic(topic, 1, &[]).await;
    }
    for (topic, operation) in [("open", "Write"), ("visible", "Describe"), ("missing", "Write")] {
        kafka.allow(topic, operation);
    }
    let relay = logging_in(&outbox, kafka, "PLAIN").set("message.load", WITH_TOPICS).start().await;

    outbox.insert_many(400, "payload, recipient", "n, ELT(n % 4 + 1, 'missing', 'visible', 'hidden', 'open')").await;

    outbox.wait_for_count("status = 'SENT'", 100).await;
    assert_eq!(outbox.wait_for_error(1, "NO_TOPIC: there is no topic missing").await.retry_count, 0);
    for id in [2, 3] {
        assert_eq!(outbox.wait_for_error(id, "NO_TOPIC: the relay may not write").await.retry_count, 0);
    }
    kafka.create_topic("missing", 1, &[]).await;
    kafka.allow("visible", "Write");
    kafka.allow("hidden", "Write");
    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 400).await;
    assert!(!relay.logs().contains("delivery is paused"), "{}", relay.logs());
    assert_eq!(["open", "missing", "visible", "hidden"].map(|topic| kafka.records(topic).len()), [100; 4]);
}

async fn each_login_works_and_a_wrong_one_is_named_without_its_secret(kafka: &Kafka) {
    let outbox = Outbox::new().await;
    kafka.allow("outbox", "Write");
    for mechanism in ["PLAIN", "SCRAM-SHA-512"] {
        let command = logging_in(&outbox, kafka, mechanism).set("log.level", "debug");
        command.output(&["doctor"]).await.expect_success();
        let relay = command.set("kafka.default.properties.debug", "all").start().await;
        outbox.wait_for_status(outbox.insert("payload = ''").await, "SENT").await;
        assert!(!relay.logs().contains(Kafka::PASSWORD));
    }

    let right = logging_in(&outbox, kafka, "SCRAM-SHA-512").set("dispatch.timeout", "3s");
    for (wrong, cause) in [
        (right.clone().set("kafka.default.properties.sasl_password", "hidden"), "CREDENTIALS"),
        (right.clone().unset("kafka.default.properties.ssl_ca_location"), "TRANSPORT"),
    ] {
        let doctor = wrong.output(&["doctor"]).await;
        assert!(
            doctor.code == Some(1) && doctor.stdout.contains(cause) && !doctor.stdout.contains("hidden"),
            "{doctor:?}"
        );
        let relay = wrong.start().await;
        assert_eq!(outbox.wait_for_error(outbox.insert("payload = ''").await, cause).await.retry_count, 0);
        assert!(!relay.logs().contains("hidden"));
        outbox.db.execute("DELETE FROM outbox").await;
    }
}
