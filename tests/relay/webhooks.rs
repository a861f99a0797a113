//! Webhook destinations, and routing among several.

use standardwebhooks::Webhook;
use testkit::{FakeFcm, FakeWebhook, HttpRequest, Reply, ReservedPort, eventually};

use crate::outbox::{Outbox, SECRET, body, refusal, with_webhook};

const SECOND_SECRET: &str = "whsec_dGhlIHNlY29uZCBzZWNyZXQgb2YgdGhlIHRlc3RzISE=";

fn is_signed_with(secret: &str, request: &HttpRequest) -> bool {
    Webhook::new(secret).unwrap().verify(&request.body, &request.headers).is_ok()
}

#[tokio::test]
async fn the_payload_arrives_byte_for_byte_and_the_official_library_verifies_it() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().start().await;

    outbox.insert(r#"payload = '{ "b": 1.0,\n  "a": "한글 🎉 \\" \\\\" }'"#).await;

    let request = &outbox.hook.wait_for_requests(1).await[0];
    assert_eq!(body(request), "{ \"b\": 1.0,\n  \"a\": \"한글 🎉 \\\" \\\\\" }");
    assert_eq!(request.method, "POST");
    assert_eq!(request.header("content-type"), Some("application/json"));
    assert!(is_signed_with(SECRET, request));
    assert!(!is_signed_with(SECOND_SECRET, request));
}

#[tokio::test]
async fn a_retry_keeps_its_id_and_is_signed_afresh_with_every_secret() {
    let outbox = Outbox::new().await;
    outbox.hook.reply_next([Reply::status(503).retry_after(2)]);
    let file = outbox.write_file("secrets", &format!("{SECOND_SECRET}\n"));
    let command = outbox.relay().set("webhooks.default.secrets_file", file.display());
    let _relay = command.set("retry.backoff", r#"["10ms"]"#).set("message.id_prefix", "shop_").start().await;

    outbox.insert("payload = '{}'").await;

    let requests = outbox.hook.wait_for_requests(2).await;
    for request in &requests {
        let id = request.header("webhook-id");
        assert!(id.is_some_and(|id| id.starts_with("shop_1-")) && id == requests[0].header("webhook-id"), "{id:?}");
        assert!(is_signed_with(SECRET, request) && is_signed_with(SECOND_SECRET, request));
    }
    let time = |index: usize| requests[index].header("webhook-timestamp").unwrap().parse::<u64>().unwrap();
    assert!(time(1) >= time(0) + 2, "Retry-After was not honoured");
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_and_credentials_in_the_url_become_a_header() {
    let (outbox, hook) = (Outbox::new().await, FakeWebhook::start_with_tls());
    let url = hook.url().replace("://", "://user:hidden@") + "/in?key=hidden";
    let command = outbox.relay().set("webhooks.default.url", url);
    let id = outbox.insert("payload = '{}'").await;

    let relay = command.start().await;
    let state = outbox.wait_for_error(id, "TRANSPORT").await;
    relay.terminate().await;
    assert!(!(relay.logs() + &state.last_error).contains("hidden"));
    assert!(hook.requests().is_empty());

    let _relay = command.set("webhooks.default.ca_file", hook.ca_file().unwrap().display()).start().await;
    let request = &hook.wait_for_requests(1).await[0];
    assert_eq!(request.header("authorization"), Some("Basic dXNlcjpoaWRkZW4="));
    assert_eq!(request.uri.path_and_query().unwrap(), "/in?key=hidden");
    assert!(is_signed_with(SECRET, request));
}

#[tokio::test]
async fn each_status_has_its_documented_effect() {
    // The reply; then the row's status, retries spent and code. No status pauses by itself.
    let cases = [
        (200, "SENT", 0, ""),
        (204, "SENT", 0, ""),
        (413, "FAILED", 0, "REJECTED"),
        (422, "FAILED", 0, "REJECTED"),
        (400, "PENDING", 1, "REJECTED"),
        (409, "PENDING", 1, "REJECTED"),
        (500, "PENDING", 1, "INTERNAL"),
        (503, "PENDING", 1, "UNAVAILABLE"),
        (307, "PENDING", 1, "WRONG_URL"),
        (404, "PENDING", 1, "WRONG_URL"),
        (410, "PENDING", 1, "WRONG_URL"),
        (401, "PENDING", 1, "CREDENTIALS"),
        (429, "PENDING", 1, "RATE_LIMITED"),
    ];
    let (outbox, elsewhere) = (Outbox::new().await, FakeWebhook::start());
    let location = elsewhere.url();
    outbox.hook.script(move |request| {
        let reply = Reply::status(body(request).parse().unwrap());
        reply.header("location", &location).retry_after(600)
    });
    let mut command = outbox.relay();
    for (reply, ..) in cases {
        command = with_webhook(command, &format!("gives{reply}"), &outbox.hook.url());
    }
    let relay = command.start().await;

    for (reply, status, retries, code) in cases {
        let name = format!("gives{reply}");
        let id = outbox.insert(&format!("payload = '{reply}', destination = '{name}'")).await;
        relay.wait_for_log(&format!("dispatched row={id} ")).await;

        let state = outbox.state(id).await;
        let seen = (state.status.as_str(), state.retry_count, state.last_error.split(':').next().unwrap());
        assert_eq!(seen, (status, retries, code), "{reply}");
        let paused = relay.metrics().await.get("destination_paused", &[("destination", &name)]);
        assert_eq!(paused, Some(0.0), "{reply}");
    }
    assert!(elsewhere.requests().is_empty(), "a redirect was followed");
}

#[tokio::test]
async fn rows_go_to_the_destination_that_they_name() {
    for binlog in [true, false] {
        let (outbox, audit, fcm) = (Outbox::new().await, FakeWebhook::start(), FakeFcm::start());
        let command = with_webhook(outbox.relay().fcm(&fcm), "audit", &audit.url());
        let command = command.set("poller.interval", if binlog { "10m" } else { "100ms" });
        let _relay = command.set("binlog.enabled", binlog).start().await;

        let insert = r#"INSERT INTO outbox (destination, recipient, payload) VALUES
            ('', NULL, 'a'), ('default', NULL, 'a'), ('audit', NULL, 'b'), ('AUDIT', NULL, 'b'),
            ('fcm', 'token-1', '{"title": "c", "count": 2}')"#;
        outbox.db.execute(insert).await;

        outbox.wait_for_count("status = 'SENT'", 5).await;
        assert_eq!(outbox.bodies(), ["a", "a"]);
        assert_eq!(audit.requests().iter().map(|request| body(request)).collect::<Vec<_>>(), ["b", "b"]);
        let push = fcm.wait_for_request(5).await;
        assert_eq!((&*push.token, &*push.data["title"], &*push.data["count"]), ("token-1", "c", "2"));
    }
}

#[tokio::test]
async fn a_dead_and_a_silent_destination_hold_up_no_other() {
    for binlog in [true, false] {
        let (outbox, silent, closed) = (Outbox::new().await, FakeWebhook::start(), ReservedPort::find());
        silent.always(Reply::hang());
        let command = with_webhook(outbox.relay(), "silent", &silent.url());
        let command = with_webhook(command, "dead", &format!("http://{}", closed.address()));
        let command =
            command.set("dispatch.max_in_flight", 16).set("dispatch.timeout", "10m").set("dispatch.lease", "20m");
        let command = command.set("poller.interval", if binlog { "10m" } else { "100ms" });
        let relay = command.set("binlog.enabled", binlog).start().await;
        outbox.insert_many(12_000, "payload, destination", "n, IF(n MOD 2, 'silent', 'dead')").await;
        eventually("the silent one is full", async || silent.in_flight() >= 14).await;
        relay.wait_for_metric("destination_paused", &[("destination", "dead")], 1.0).await;

        outbox.insert_many(100, "payload", "n").await;

        outbox.wait_for_count("status = 'SENT'", 100).await;
        assert_eq!(outbox.count("status = 'PENDING'").await, 12_000);
        assert!(silent.requests().len() <= 16);
    }
}

#[tokio::test]
async fn a_row_for_an_unknown_destination_waits_for_it_and_a_url_in_a_row_is_only_a_name() {
    let (outbox, later) = (Outbox::new().await, FakeWebhook::start());
    let relay = outbox.relay().start().await;

    let unknown = outbox.insert("payload = 'a', destination = 'later'").await;
    let url = outbox.insert(&format!("payload = 'b', destination = '{}'", later.url())).await;
    let ordinary = outbox.insert("payload = 'c'").await;

    outbox.wait_for_status(ordinary, "SENT").await;
    for id in [unknown, url] {
        let state = outbox.wait_for_error(id, "NO_DESTINATION").await;
        assert_eq!((state.status.as_str(), state.retry_count), ("PENDING", 0));
    }
    relay.terminate().await;
    let _relay = with_webhook(outbox.relay(), "later", &later.url()).start().await;
    outbox.wait_for_status(unknown, "SENT").await;
    assert_eq!(later.requests().len(), 1);
    assert_eq!(outbox.bodies(), ["c"]);
}

#[tokio::test]
async fn an_oversized_payload_fails_alone() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().start().await;

    outbox.insert_many(2, "payload", "REPEAT('x', IF(n, 1000000, 1100000))").await;

    assert!(outbox.wait_for_status(1, "FAILED").await.last_error.contains("message.max_bytes"));
    outbox.wait_for_status(2, "SENT").await;
    assert_eq!(outbox.hook.requests()[0].body.len(), 1_000_000);
}

#[tokio::test]
async fn a_bad_webhook_setting_stops_the_start_without_showing_a_secret() {
    let outbox = Outbox::new().await;
    let with = |key: &str, value: &str| outbox.relay().set(&format!("webhooks.default.{key}"), value);
    let cases = [
        (outbox.relay().unset("webhooks.default.url"), "webhooks.default.url is not set"),
        (with("url", "ftp://hidden@127.0.0.1/"), "must start with https://"),
        (with("secrets", "[]"), "webhooks.default.secrets is empty"),
        (with("secrets", r#"["hidden"]"#), "`whsec_` and base64"),
        (with("secrets", r#"["whsec_aGlkZGVu"]"#), "24"),
        (with("sign", "false"), "sign"),
        (with("bearer_token", "Bearer hidden"), "without `Bearer`"),
        (with("bearer_token_file", "hidden"), "bearer_token_file"),
        (with("bearer_token", "hidden").set("webhooks.default.headers.authorization", "hidden"), "twice"),
        (with("headers.webhook_id", "hidden"), "set by the relay"),
        (with("headers.transfer_encoding", "hidden"), "would break the request"),
        (with("headers.x_api_key", r#""hidden\nx: y""#), "line break"),
        (with("secrets", "whsec_hidden"), "expected a list"),
        (outbox.relay().set("dispatch.destination", "other"), "one of default"),
    ];
    for (command, reason) in cases {
        let error = refusal(&command).await;
        assert!(error.contains(reason) && !error.contains("hidden"), "{error}");
    }
}
