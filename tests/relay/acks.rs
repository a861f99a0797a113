//! Device acknowledgements: from the receipt in a message to the reports and to retention.

mod browser;
mod listener;

use std::net::SocketAddr;

use chrono::NaiveDateTime;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use testkit::{FakeFcm, PATIENCE, Proxy, Relay, RelayCommand, Reply, Status, eventually};

use crate::{
    outbox::{Outbox, documented, money_for, refusal, transfers, with_webhook},
    support::{locking, stack},
};

const SECRET: &str = "the secret that signs the tests' receipts";
const NEW_SECRET: &str = "the secret that comes after a rotation";

fn with_acks(command: RelayCommand) -> RelayCommand {
    command.set("acks.listen", "127.0.0.1:0").set("acks.secrets", json!([SECRET]))
}

/// `config/transfer.toml` with `[acks]`, migrated.
struct Setting {
    outbox: Outbox,
    fcm: FakeFcm,
    command: RelayCommand,
}

impl Setting {
    async fn new() -> Self {
        let (outbox, fcm, command) = transfers().await;
        let command = with_acks(command);
        command.output(&["migrate"]).await.expect_success();
        Self { outbox, fcm, command }
    }

    /// Has a running relay send a row, and returns its id and its receipt.
    async fn push(&self) -> (u64, String) {
        let id = self.outbox.insert(&money_for(1)).await;
        self.outbox.wait_for_status(id, "SENT").await;
        (id, self.fcm.wait_for_request(id).await.data["receipt"].clone())
    }

    async fn recorded(&self) -> usize {
        self.outbox.db.value("SELECT COUNT(*) FROM outbox_receipts").await
    }

    /// Sent rows `days` old, of which those that meet `confirmed` took `id` milliseconds to the device.
    async fn add_history(&self, count: usize, days: u32, confirmed: &str) {
        let values = format!("'{{}}', 'SENT', NOW() - INTERVAL {days} DAY, NOW() - INTERVAL {days} DAY");
        self.outbox.insert_many(count, "payload, status, created_at, updated_at", &values).await;
        let receipts = format!(
            "INSERT IGNORE INTO outbox_receipts \
             SELECT 'outbox', id, created_at, created_at + INTERVAL id * 1000 MICROSECOND FROM outbox WHERE {confirmed}"
        );
        self.outbox.db.execute(&receipts).await;
    }
}

/// A client of one relay's listener.
struct Device {
    address: SocketAddr,
    client: Client,
}

impl Device {
    async fn of(relay: &Relay) -> Self {
        let line = relay.wait_for_log("taking receipts").await;
        let address = line.split(['=', ' ']).find_map(|word| word.parse().ok()).unwrap();
        let client = Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0).timeout(PATIENCE);
        Self { address, client: client.build().unwrap() }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    async fn post(&self, body: &str) -> u16 {
        self.request(Method::POST, "/ack").body(body.to_owned()).send().await.unwrap().status().as_u16()
    }
}

async fn counted(relay: &Relay, result: &str) -> f64 {
    relay.metric("acks_total", &[("result", result)]).await
}

async fn report(command: &RelayCommand) -> Value {
    command.output(&["status", "--json"]).await.expect_success().json()["acks"].take()
}

async fn unconfirmed(command: &RelayCommand, options: &[&str]) -> Vec<String> {
    let listed = command.output(&[&["list", "--unconfirmed", "--json"], options].concat()).await.expect_success();
    listed.json().as_array().unwrap().iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_rental_push_is_confirmed_once_and_an_unconfirmed_one_stays_sent() {
    let stack = stack().await;
    let command = with_acks(stack.relay()).set("retry.backoff", r#"["10ms"]"#);
    let definition = async || stack.db.value::<(String, String)>("SHOW CREATE TABLE notification_push_outbox").await;
    let before = definition().await;
    assert!(refusal(&command).await.contains("create it with `outbox-relay migrate`"));

    stack.db.grant("CREATE, SELECT, INSERT ON *").await;
    for said in ["outbox_receipts: migrated to version 1", "outbox_receipts: up to date"] {
        assert!(command.output(&["migrate"]).await.expect_success().stdout.contains(said));
    }
    assert_eq!(definition().await, before);
    stack.db.revoke("CREATE, SELECT, INSERT ON *").await;
    for (granted, missing) in [("SELECT, INSERT", "DELETE"), ("SELECT, DELETE", "INSERT"), ("INSERT, DELETE", "SELECT")]
    {
        stack.db.grant(&format!("{granted} ON outbox_receipts")).await;
        let logs = refusal(&command).await;
        assert!(logs.contains("grant SELECT, INSERT and DELETE on it"), "without {missing}: {logs}");
        stack.db.revoke(&format!("{granted} ON outbox_receipts")).await;
    }
    stack.db.grant("SELECT, INSERT, DELETE ON outbox_receipts").await;

    let relay = command.start().await;
    let (device, member) = (Device::of(&relay).await, stack.db.add_member("token").await);
    stack.fcm.reply_next([Reply::ok().lost()]);
    let sent_twice = stack.db.push(member).await;
    stack.db.wait_for_status(sent_twice, Status::Sent).await;
    let ignored = stack.db.push(member).await;
    stack.db.wait_for_status(ignored, Status::Sent).await;
    let rows = format!("{:?}", stack.db.rows().await);
    let receipts: Vec<_> = stack.fcm.requests_for(sent_twice).iter().map(|push| push.data["receipt"].clone()).collect();
    assert_ne!(receipts[0], receipts[1]);

    let posts = receipts.iter().cycle().take(20).map(|receipt| device.post(receipt));
    assert_eq!(join_all(posts).await, [204; 20]);
    assert_eq!(device.post(&format!("{}\n", receipts[0])).await, 204);

    assert_eq!([counted(&relay, "confirmed").await, counted(&relay, "repeated").await], [1.0, 20.0]);
    assert_eq!(format!("{:?}", stack.db.rows().await), rows);
    assert_eq!(unconfirmed(&command, &[]).await, [ignored.to_string()]);
    let report = report(&command).await;
    assert_eq!(
        [&report["sent"], &report["confirmed"], &report["confirmed_share"]],
        [&json!(2), &json!(1), &json!(0.5)]
    );
    let (reported, observed) =
        (report["to_device_p50_seconds"].as_f64().unwrap(), relay.metric("ack_latency_seconds_sum", &[]).await);
    assert!(reported > 0.0 && (reported - observed).abs() < 1e-5, "{reported} and {observed}");
    assert!(!relay.logs().contains(&receipts[0]) && !relay.logs().contains(SECRET));
    command.output(&["purge"]).await.expect_success();
}

#[tokio::test]
async fn another_relay_takes_a_receipt_while_its_secret_is_listed_and_it_is_young() {
    let setting = Setting::new().await;
    let signer = setting.command.start().await;
    let (id, receipt) = setting.push().await;
    assert!(signer.terminate().await.success());
    let preview = setting.command.output(&["preview", &id.to_string()]).await.expect_success().stdout;
    assert!(preview.contains(&"*".repeat(receipt.len())), "a masked receipt in {preview}");
    let secrets = setting.outbox.write_file("ack-secrets", &format!("{NEW_SECRET}\n{SECRET}\n"));
    let rotated = setting.command.clone().unset("acks.secrets").set("acks.secrets_file", secrets.display());

    for (command, status, recorded) in [
        (setting.command.clone().set("acks.secrets", json!([NEW_SECRET])), 400, 0),
        (setting.command.clone().set("acks.max_age", "1ms"), 410, 0),
        (rotated, 204, 1),
        (setting.command.clone(), 204, 1),
    ] {
        let relay = command.start().await;
        assert_eq!(Device::of(&relay).await.post(&receipt).await, status);
        assert_eq!(setting.recorded().await, recorded);
    }
    let joined: (u64, Option<NaiveDateTime>, Option<NaiveDateTime>) =
        setting.outbox.db.value(&documented("acks.md", "sql", "JOIN")).await;
    assert!(joined.0 == id && joined.1.is_some() && joined.1 < joined.2, "{joined:?}");
}

#[tokio::test]
async fn every_kind_of_id_is_confirmed_and_outboxes_that_share_the_side_table_stay_apart() {
    let setting = Setting::new().await;
    let mut tables = vec![
        ("BIGINT", "7", "8", "8"),
        ("INT(6) UNSIGNED ZEROFILL", "8", "7", "7"),
        ("BIGINT UNSIGNED", "18446744073709551615", "1", "1"),
        ("VARCHAR(100) COLLATE utf8mb4_bin", r"'a.''\\한'", r"'A.''\\한'", r"A.'\한"),
        ("BINARY(4)", "x'00ff2700'", "x'00ff2701'", "00ff2701"),
    ];
    if setting.outbox.db.server().is_mariadb() {
        let ignored = "'0190f3a2-7c1e-7b3a-9f00-5d2c8e6a1b00'";
        tables.push(("UUID", "UUID()", ignored, ignored.trim_matches('\'')));
    }
    let mut last_receipt = String::new();
    for (index, (definition, confirmed, ignored, shown)) in tables.into_iter().enumerate() {
        let table = format!("events{index}");
        let create = format!(
            "CREATE TABLE {table} LIKE outbox; ALTER TABLE {table} DROP id; \
             ALTER TABLE {table} ADD id {definition} NOT NULL PRIMARY KEY; \
             INSERT INTO {table} (id, payload, recipient) VALUES ({confirmed}, '{{}}', '{table}'), ({ignored}, '{{}}', 'other')"
        );
        setting.outbox.db.execute(&create).await;
        let config = setting.outbox.write_file("plain.toml", "database.time_zone = 'UTC'");
        let command = setting.command.clone().config(config).set("outbox.table", &table);
        let relay = command.start().await;
        relay.wait_for_metric("dispatch_total", &[("outcome", "sent")], 2.0).await;
        let device = Device::of(&relay).await;

        assert_eq!(device.post(&last_receipt).await, 400, "another table's receipt");
        last_receipt = setting.fcm.requests_where(|push| push.token == table)[0].data["receipt"].clone();
        assert_eq!(device.post(&last_receipt).await, 204);

        assert_eq!(unconfirmed(&command, &[]).await, [shown], "{definition}");
    }
}

#[tokio::test]
async fn success_is_answered_only_once_the_receipt_is_stored_even_during_a_stop() {
    let setting = Setting::new().await;
    let db = &setting.outbox.db;
    let proxy = Proxy::to(db.server().address());
    let relay = setting.command.clone().set("database.url", db.url_via(proxy.address())).start().await;
    let device = Device::of(&relay).await;
    let [(_, first), (_, second)] = [setting.push().await, setting.push().await];

    proxy.refuse();
    assert_eq!(device.post(&first).await, 503);
    assert_eq!((setting.recorded().await, counted(&relay, "refused").await), (0, 1.0));
    proxy.resume();
    eventually("the receipt is taken", async || device.post(&first).await == 204).await;
    assert_eq!(setting.recorded().await, 1);

    let mut holder = db.conn().await;
    holder.query_drop("LOCK TABLES outbox_receipts WRITE").await.unwrap();
    let _silent = tokio::net::TcpStream::connect(device.address).await.unwrap();
    let stop = async {
        let waiting = format!(
            "SELECT COUNT(*) FROM information_schema.processlist WHERE user = '{}' AND info LIKE '%outbox_receipts%'",
            db.name()
        );
        eventually("the recorder waits", async || db.value::<u32>(&waiting).await == 1).await;
        relay.signal(testkit::Signal::SIGTERM);
        eventually("the port is closed", async || tokio::net::TcpStream::connect(device.address).await.is_err()).await;
        holder.query_drop("UNLOCK TABLES").await.unwrap();
    };
    assert_eq!(tokio::join!(device.post(&second), stop).0, 204);
    assert!(relay.wait_for_exit().await.success());
    assert_eq!(setting.recorded().await, 2);
    assert!(!relay.logs().contains("stopped before"));
}

#[tokio::test]
async fn reports_count_only_sent_pushes_and_say_where_they_stop() {
    let setting = Setting::new().await;
    let command = with_webhook(setting.command.clone(), "partner", &setting.outbox.hook.url());
    let command = command.set("dispatch.destination", "fcm");
    assert_eq!(report(&command).await["confirmed_share"], Value::Null);
    setting.add_history(200, 0, "id <= 150").await;
    setting.add_history(2, 3, "FALSE").await;
    setting.outbox.insert("payload = '', status = 'SENT', destination = 'partner'").await;
    setting.outbox.insert("payload = '', status = 'FAILED'").await;

    let figures = json!({
        "sent": 200, "confirmed": 150, "confirmed_share": 0.75, "capped": false,
        "to_device_p50_seconds": 0.075, "to_device_p99_seconds": 0.149,
    });
    assert_eq!(report(&command).await, figures);
    let text = command.output(&["status"]).await.expect_success().stdout;
    assert!(text.contains("150 of 200 (75.0 %)") && text.contains("median 0.075 s, 99th percentile 0.149 s"), "{text}");
    assert_eq!(unconfirmed(&command, &["--limit", "2"]).await, ["200", "199"]);
    assert_eq!(unconfirmed(&command, &["--limit", "99"]).await.len(), 52);
    assert_eq!(unconfirmed(&command, &["--older-than", "1d"]).await.len(), 2);

    setting.add_history(100_000, 1, "created_at BETWEEN NOW() - INTERVAL 2 DAY AND NOW() - INTERVAL 1 DAY").await;
    let wider = command.output(&["status", "--newer-than", "2d", "--json"]).await.expect_success().json();
    assert_eq!([&wider["acks"]["sent"], &wider["acks"]["capped"]], [&json!(9999), &json!(true)]);
    assert_eq!(report(&command).await, figures);
    let partial = command.output(&["list", "--unconfirmed", "--limit", "99", "--json"]).await;
    assert_eq!((partial.code, partial.json().as_array().unwrap().len()), (Some(4), 50));
    assert!(partial.stderr.contains("add --until 86"), "{partial:?}");
}

#[tokio::test]
async fn retention_deletes_a_receipt_after_its_row_and_after_it_could_come_again() {
    let setting = Setting::new().await;
    for days in [10, 9, 8, 6] {
        setting.add_history(10, days, "TRUE").await;
    }
    let others = "INSERT INTO outbox_receipts VALUES ('events', '1', NOW() - INTERVAL 99 DAY, NOW())";
    setting.outbox.db.execute(others).await;
    let command = setting.command.clone().set("retention.batch_size", 5);
    let left = async || (setting.outbox.count("TRUE").await, setting.recorded().await - 1);

    command.output(&["purge", "--dry-run"]).await.expect_success();
    assert_eq!(left().await, (40, 40));
    assert_eq!(command.output(&["purge", "--max-batches", "3"]).await.code, Some(4));
    assert_eq!(left().await, (25, 30));
    assert_eq!(unconfirmed(&command, &[]).await, [""; 0]);

    command.clone().set("acks.max_age", "10d").output(&["purge"]).await.expect_success();
    assert_eq!(left().await, (10, 30));
    assert_eq!(command.output(&["purge", "--max-batches", "1"]).await.code, Some(4));
    assert_eq!(left().await, (10, 25));

    let mut holder = setting.outbox.db.conn().await;
    let oldest = "SELECT outbox_id FROM outbox_receipts WHERE outbox_table = 'outbox' ORDER BY sent_at";
    let oldest: String = setting.outbox.db.value(oldest).await;
    let lock = format!("BEGIN; DELETE FROM outbox_receipts WHERE outbox_table = 'outbox' AND outbox_id = '{oldest}'");
    holder.query_drop(lock).await.unwrap();
    assert!(command.output(&["purge"]).await.stderr.contains("other transactions hold them"));
    assert_eq!(left().await, (10, 11));
    holder.query_drop("ROLLBACK").await.unwrap();

    command.start().await.wait_for_log("next purge").await;
    assert_eq!(left().await, (10, 10));
}

#[tokio::test]
async fn a_purge_that_goes_round_again_for_a_locked_row_keeps_to_its_cap_on_receipts() {
    let setting = Setting::new().await;
    setting.add_history(20, 10, "TRUE").await;
    setting.outbox.db.execute("DELETE FROM outbox").await;
    setting.add_history(1, 8, "TRUE").await;
    let _holder = locking(&setting.outbox.db, "outbox").await;

    let purge = setting.command.clone().set("retention.batch_size", 5).output(&["purge", "--max-batches", "1"]).await;

    assert!(purge.stderr.contains("other transactions hold them"), "{purge:?}");
    assert_eq!(setting.recorded().await, 16);
}

#[tokio::test]
async fn a_configuration_that_cannot_work_is_refused_with_the_fix() {
    let setting = Setting::new().await;
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (key, value, said) in [
        ("acks.secrets", json!([SECRET, "hunter2"]).to_string(), "at least 32 characters; make one with"),
        ("acks.secrets", "[]".into(), "acks.secrets is empty"),
        ("acks.allowed_origins", r#"["app.example.com"]"#.into(), "is not an origin"),
        ("acks.allowed_origins", r#"["https://*.example.com"]"#.into(), "is not an origin"),
        ("acks.allowed_origins", r#"["https://example.com/app"]"#.into(), "is not an origin"),
        ("acks.max_age", "0".into(), "acks.max_age must be longer than 0"),
        ("acks.table", "outbox".into(), "a table of their own"),
        ("acks.table", "push_tokens".into(), "check acks.table"),
        ("acks.listen", taken.local_addr().unwrap().to_string(), "change acks.listen"),
    ] {
        let logs = refusal(&setting.command.clone().set(key, value)).await;
        assert!(logs.contains(said) && !logs.contains("hunter2"), "{key}: {logs}");
    }
    assert!(refusal(&with_acks(setting.outbox.relay())).await.contains("only FCM messages carry a receipt"));
    let migration = setting.command.clone().set("acks.table", "push_tokens").output(&["migrate"]).await;
    assert!(migration.stderr.contains("set another acks.table"), "{migration:?}");
    let listing = setting.outbox.relay().output(&["list", "--unconfirmed"]).await;
    assert!(listing.stderr.contains("has no [acks]"), "{listing:?}");
}

#[tokio::test]
async fn a_reload_keeps_the_listeners_port_and_takes_new_secrets() {
    let setting = Setting::new().await;
    let secrets = setting.outbox.write_file("secrets", SECRET);
    let relay = setting.command.clone().unset("acks.secrets").set("acks.secrets_file", secrets.display()).start().await;
    let (device, (_, old_receipt)) = (Device::of(&relay).await, setting.push().await);

    setting.outbox.write_file("secrets", NEW_SECRET);
    relay.reload().await;

    let (_, new_receipt) = setting.push().await;
    assert_eq!(device.post(&new_receipt).await, 204);
    assert_ne!(device.post(&old_receipt).await, 204);
    assert_eq!(setting.recorded().await, 1);
}
