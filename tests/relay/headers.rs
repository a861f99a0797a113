//! What goes with a payload: configured headers, a bearer token, and the row's kind, headers, content type and id.

use std::{collections::BTreeMap, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use mysql_async::prelude::Queryable;
use serde_json::{Value, json};
use testkit::{Mysql, Reply, eventually};

use crate::{
    outbox::{Outbox, documented, shipped},
    support::relay,
};

const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

async fn insert_with_headers(outbox: &Outbox, headers: &Value) -> u64 {
    let mut conn = outbox.db.conn().await;
    conn.exec_drop("INSERT INTO outbox (payload, headers) VALUES ('{}', ?)", (headers.to_string(),)).await.unwrap();
    conn.last_insert_id().unwrap()
}

#[tokio::test]
async fn a_rows_kind_and_headers_reach_the_receiver_with_default_settings() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().start().await;

    outbox.db.execute(&documented("webhooks.md", "sql", "traceparent")).await;
    let request = &outbox.hook.wait_for_requests(1).await[0];
    assert_eq!((request.header("traceparent"), request.header("outbox-kind")), (Some(TRACE), Some("order.paid")));

    outbox.insert(r#"payload = '', kind = '대여\r\nx: 1%', headers = '{"n": 7, "none": null, "name": "é"}'"#).await;
    let request = &outbox.hook.wait_for_requests(2).await[1];
    assert_eq!(request.header("outbox-kind"), Some("%EB%8C%80%EC%97%AC%0D%0Ax: 1%25"));
    assert_eq!((request.header("n"), request.header("none"), request.header("x")), (Some("7"), None, None));
    assert_eq!(request.headers["name"].as_bytes(), "é".as_bytes());
}

#[tokio::test]
async fn secrets_in_headers_are_sent_and_never_shown_and_no_row_replaces_them() {
    let outbox = Outbox::new().await;
    outbox.hook.reply_next([Reply::status(401)]);
    let command = outbox.relay().set("webhooks.default.bearer_token", "hidden-1").set("log.level", "debug");
    let command = command.set("webhooks.default.headers.x_api_key", "hidden-2").set("retry.backoff", r#"["10ms"]"#);
    let relay = command.start().await;
    let names = ["Authorization", "X-API-KEY", "Webhook-Id", "outbox-kind", "Host", "Content-Length", "User-Agent"];
    let mut headers: Value = names.into_iter().map(|name| (name, "forged")).collect();
    headers["traceparent"] = TRACE.into();

    outbox.wait_for_status(insert_with_headers(&outbox, &headers).await, "SENT").await;

    let request = &outbox.hook.requests()[1];
    let mut sent: BTreeMap<_, _> =
        request.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    assert_eq!(sent.len(), request.headers.len(), "a header is there twice");
    assert_eq!((sent["authorization"], sent["x-api-key"]), ("Bearer hidden-1", "hidden-2"));
    assert!(!sent.values().any(|value| *value == "forged"), "{sent:?}");

    let preview = command.output(&["preview", "1", "--json"]).await.expect_success().json();
    sent.retain(|name, _| !["host", "content-length"].contains(name));
    sent.extend(["authorization", "x-api-key", "webhook-signature"].map(|name| (name, "********")));
    sent.insert("webhook-timestamp", preview["headers"]["webhook-timestamp"].as_str().unwrap());
    assert_eq!(preview["headers"], json!(sent));
    let doctor = command.output(&["doctor"]).await;
    assert!(![relay.logs(), doctor.stdout, doctor.stderr].concat().contains("hidden"));
}

#[tokio::test]
async fn a_bearer_tokens_file_may_be_replaced_and_signing_may_be_turned_off() {
    let outbox = Outbox::new().await;
    let file = outbox.write_file("token", "\u{feff}first\r\n");
    let command = outbox.relay().unset("webhooks.default.secrets").set("webhooks.default.sign", false);
    let _relay = command.set("webhooks.default.bearer_token_file", file.display()).start().await;
    let next_request = async || {
        outbox.wait_for_status(outbox.insert("payload = '{}'").await, "SENT").await;
        outbox.hook.requests().pop().unwrap()
    };

    let first = next_request().await;
    assert_eq!((first.header("authorization"), first.header("webhook-signature")), (Some("Bearer first"), None));
    assert!(first.header("webhook-id").is_some());

    fs::write(file, "second").unwrap();
    eventually("the new token goes", async || next_request().await.header("authorization") == Some("Bearer second"))
        .await;
}

#[tokio::test]
async fn a_header_that_would_break_the_request_fails_its_row_alone() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().start().await;
    let cases = [
        (json!({"x": "hidden\r\n\r\nPOST /admin HTTP/1.1"}), "line break"),
        (json!({"x": "hidden\u{0}"}), "control character"),
        (json!({"x: y\r\nz": "hidden"}), "name that HTTP does not allow"),
        (json!({"": "hidden"}), "name that HTTP does not allow"),
        (json!({"Transfer-Encoding": "chunked"}), "would break the request"),
        (json!({"x": ["hidden"]}), "must be a text"),
        (json!(["hidden"]), "not a JSON object"),
        (json!({"x": "hidden".repeat(3000)}), "may have 64 of 12288"),
        ((0..65).map(|n| (format!("x-{n}"), "1")).collect(), "65 headers"),
    ];
    for (headers, reason) in &cases {
        let (bad, good) = (insert_with_headers(&outbox, headers).await, outbox.insert("payload = 'good'").await);

        let error = outbox.wait_for_status(bad, "FAILED").await.last_error;
        assert!(error.starts_with("BAD_MESSAGE") && error.contains(reason) && !error.contains("hidden"), "{error}");
        outbox.wait_for_status(good, "SENT").await;
    }
    assert_eq!(outbox.bodies(), vec!["good"; cases.len()]);
}

const BINARY_LOAD: &str = "SELECT id, UNHEX(payload) AS payload, kind AS content_type, dedupe_key AS message_id \
                           FROM outbox WHERE id IN (:ids)";

#[tokio::test]
async fn a_row_has_its_own_content_type_and_id_and_a_binary_payload_is_not_called_json() {
    let outbox = Outbox::new().await;
    let command = outbox.relay().set("message.load", BINARY_LOAD);
    let _relay = command.start().await;

    outbox.insert("payload = '00FF80', kind = 'application/x-protobuf', dedupe_key = 'evt_1.2'").await;
    outbox.hook.wait_for_requests(1).await;
    outbox.insert("payload = '00FF80'").await;

    let requests = outbox.hook.wait_for_requests(2).await;
    let types: Vec<_> = requests.iter().map(|request| request.header("content-type").unwrap()).collect();
    assert_eq!(types, ["application/x-protobuf", "application/octet-stream"]);
    assert_eq!((requests[0].header("webhook-id"), &*requests[0].body), (Some("evt_1%2E2"), &[0, 255, 128][..]));
    assert_eq!(command.output(&["preview", "1", "--json"]).await.json()["body_base64"], "AP+A");
    let smuggler = outbox.insert(r"payload = '', kind = 'text/plain\r\nx: y'").await;
    assert!(outbox.wait_for_status(smuggler, "FAILED").await.last_error.contains("content-type"));
}

#[tokio::test]
async fn stdout_loses_no_byte() {
    let outbox = Outbox::new().await;
    let command = relay().without_fcm().database(&outbox.db).config(shipped("config/stdout.toml"));
    let relay = command.set("message.load", BINARY_LOAD).start().await;
    let bytes: Vec<u8> = (0..=255).collect();

    let id = outbox.insert(&format!("payload = '{}', dedupe_key = 'own'", hex::encode(&bytes))).await;

    outbox.wait_for_status(id, "SENT").await;
    relay.terminate().await;
    let line: Value = serde_json::from_str(&relay.stdout()).unwrap();
    assert_eq!(line, json!({"id": "own", "kind": null, "payload_base64": BASE64_STANDARD.encode(bytes)}));
}

#[tokio::test]
async fn a_table_of_version_1_delivers_before_and_after_migrate_and_keeps_its_rows() {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    outbox.db.execute(&fs::read_to_string(shipped("migrations/outbox/0001_create.sql")).unwrap()).await;
    let _relay = outbox.relay().start().await;
    outbox.wait_for_status(outbox.insert("payload = 'before', kind = 'k'").await, "SENT").await;
    outbox.insert("payload = 'later', ordering_key = 'k', deliver_at = NOW() + INTERVAL 1 DAY").await;
    let rows = "SELECT CONCAT_WS('|', id, payload, kind, status, ordering_key, deliver_at, created_at, updated_at) \
                FROM outbox ORDER BY id";
    let before: Vec<String> = outbox.db.query(rows).await;

    assert_eq!(outbox.relay().output(&["migrate"]).await.stdout, "outbox: migrated to version 2\n");

    assert_eq!(outbox.db.query::<String>(rows).await, before);
    outbox.wait_for_status(insert_with_headers(&outbox, &json!({"traceparent": TRACE})).await, "SENT").await;
    let requests = outbox.hook.requests();
    assert_eq!(requests.iter().map(|request| request.header("traceparent")).collect::<Vec<_>>(), [None, Some(TRACE)]);
}

#[tokio::test]
async fn migrate_gives_way_to_writers_while_a_transaction_stays_open() {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    outbox.db.execute(&fs::read_to_string(shipped("migrations/outbox/0001_create.sql")).unwrap()).await;
    let mut open = outbox.db.conn().await;
    open.query_drop("BEGIN; INSERT INTO outbox (payload) VALUES ('open')").await.unwrap();

    let migrate = outbox.relay().spawn(&["migrate"]);
    migrate.wait_for_log("waiting for the table's open transactions").await;
    outbox.insert("payload = 'meanwhile'").await;
    open.query_drop("COMMIT").await.unwrap();

    eventually("migrate ends", async || migrate.exit_status().is_some()).await;
    assert_eq!(outbox.count("headers IS NULL").await, 2);
}
