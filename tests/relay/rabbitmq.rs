//! RabbitMQ.

use futures_util::FutureExt;
use serde_json::json;
use testkit::{RabbitMq, ReservedPort, scratch_dir};

use crate::outbox::{Outbox, refusal};

#[tokio::test]
async fn with_no_broker_rows_wait_and_no_error_shows_the_password() {
    let (outbox, closed) = (Outbox::new().await, ReservedPort::find());
    let command = outbox.relay_to_rabbitmq(&format!("amqp://relay:hidden@{}", closed.address()));
    let relay = command.start().await;

    let too_long = outbox.insert("payload = '', headers = JSON_OBJECT(REPEAT('x', 256), '')").await;
    let id = outbox.insert("payload = '{}', kind = 'order.paid'").await;
    let has_nul = outbox.insert("payload = '', kind = CONCAT('a', CHAR(0))").await;

    assert!(outbox.wait_for_status(has_nul, "FAILED").await.last_error.contains("NUL"));
    assert!(outbox.wait_for_status(too_long, "FAILED").await.last_error.contains("AMQP takes 255"));
    assert_eq!(outbox.wait_for_error(id, "TRANSPORT").await.retry_count, 0);
    let preview = command.output(&["preview", "2", "--json"]).await.expect_success().json();
    assert_eq!(preview["topic"], "order.paid");
    assert_eq!(preview["headers"], json!({"content-type": "application/json", "outbox-kind": "order.paid"}));
    let malformed = refusal(&outbox.relay_to_rabbitmq("http://relay:hidden@127.0.0.1")).await;
    assert!(malformed.contains("amqp.default.url is not of the form"), "{malformed}");
    assert!(![relay.logs(), malformed, command.output(&["doctor"]).await.stdout].concat().contains("hidden"));
}

/// A broker takes seconds to start, so these share one.
#[tokio::test]
#[ignore = "needs RabbitMQ; see .ci/run"]
async fn confirms_routing_tls_and_alarms_work_on_a_real_broker() {
    let rabbit = RabbitMq::start().await;
    let cases = [
        a_message_is_persistent_and_has_the_rows_headers_also_over_tls(&rabbit).boxed_local(),
        only_rows_that_reach_a_queue_are_sent_and_a_bad_one_fails_alone(&rabbit).boxed_local(),
        doctor_passes_the_preset_and_names_what_is_wrong(&rabbit).boxed_local(),
        a_blocked_connection_spends_no_retry(&rabbit).boxed_local(),
    ];
    for case in cases {
        case.await;
    }
}

async fn a_message_is_persistent_and_has_the_rows_headers_also_over_tls(rabbit: &RabbitMq) {
    let outbox = Outbox::new().await;
    rabbit.declare("paid").await;
    let command = outbox.relay_to_rabbitmq(&rabbit.secure_url()).set("message.unique_ids", false);
    let id = outbox.insert(r#"payload = '한글', kind = 'paid', headers = '{"traceparent": "t"}'"#).await;
    let distrustful = command.start().await;
    outbox.wait_for_error(id, "set ca_file").await;
    distrustful.terminate().await;

    let _relay = command.set("amqp.default.ca_file", rabbit.ca_file().display()).start().await;

    outbox.wait_for_status(id, "SENT").await;
    let [message] = &rabbit.take("paid").await[..] else { panic!("not one message") };
    let (properties, text) = (&message.properties, |text: &Option<_>| text.as_ref().map(ToString::to_string));
    assert_eq!((&*message.data, *properties.delivery_mode()), ("한글".as_bytes(), Some(2)));
    let texts = [properties.message_id(), properties.kind(), properties.content_type()].map(text);
    assert_eq!(json!(texts), json!(["1", "paid", "application/json"]));
    let headers = properties.headers().iter().flatten();
    let headers: Vec<_> = headers.map(|(name, value)| format!("{name}={}", value.as_long_string().unwrap())).collect();
    assert_eq!(headers, ["outbox-kind=paid", "traceparent=t"]);
}

async fn only_rows_that_reach_a_queue_are_sent_and_a_bad_one_fails_alone(rabbit: &RabbitMq) {
    let outbox = Outbox::new().await;
    rabbit.declare("bound").await;
    let _relay = outbox.relay_to_rabbitmq(&rabbit.url()).start().await;
    let payload = format!("LPAD(n, IF(n = 300, {}, 9), ' ')", RabbitMq::MOST_BYTES + 1);

    outbox.insert_many(600, "payload, kind", &format!("{payload}, IF(n % 2, 'unbound', 'bound')")).await;

    assert!(outbox.wait_for_status(301, "FAILED").await.last_error.starts_with("REJECTED"));
    outbox.wait_for_count("kind = 'unbound' AND retry_count = 0 AND last_error LIKE 'UNROUTABLE%'", 300).await;
    outbox.wait_for_count("kind = 'bound' AND status = 'SENT' AND retry_count = 0", 299).await;
    rabbit.declare("unbound").await;
    outbox.wait_for_count("status = 'SENT'", 599).await;
    assert_eq!((rabbit.take("bound").await.len(), rabbit.take("unbound").await.len()), (299, 300));
}

async fn doctor_passes_the_preset_and_names_what_is_wrong(rabbit: &RabbitMq) {
    let (outbox, folder) = (Outbox::new().await, scratch_dir());
    let right = outbox.relay_to_rabbitmq(&rabbit.url()).config(folder.path().join("relay.toml"));
    right.output(&["init", "--preset", "rabbitmq"]).await.expect_success();
    right.output(&["doctor"]).await.expect_success();
    for (key, value, said) in [
        ("exchange", "absent".to_owned(), "declare the exchange"),
        ("url", rabbit.url().replace("hidden", "hidden-wrong"), "CREDENTIALS"),
        ("url", rabbit.url() + "/absent", "the vhost"),
    ] {
        let doctor = right.clone().set(&format!("amqp.default.{key}"), value).output(&["doctor"]).await;
        assert!(
            doctor.code == Some(1) && doctor.stdout.contains(said) && !doctor.stdout.contains("hidden"),
            "{doctor:?}"
        );
    }
}

async fn a_blocked_connection_spends_no_retry(rabbit: &RabbitMq) {
    let outbox = Outbox::new().await;
    rabbit.declare("blocked").await;
    let _relay = outbox.relay_to_rabbitmq(&rabbit.url()).set("dispatch.timeout", "2s").start().await;
    rabbit.block_publishers(true);

    outbox.insert_many(5, "payload, kind, ordering_key", "n, 'blocked', 'k'").await;
    outbox.wait_for_error(1, "blocks publishers").await;
    rabbit.block_publishers(false);

    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 5).await;
    let mut bodies: Vec<_> = rabbit.take("blocked").await.into_iter().map(|message| message.data).collect();
    bodies.dedup();
    assert_eq!(bodies.concat(), b"01234");
}
