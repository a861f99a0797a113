//! The table that `migrate` creates, and what a writer can ask of a row.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{Mysql, Reply, eventually};

use crate::outbox::{Outbox, StatementLog, documented, refusal, shipped};
use crate::support::relay;

#[tokio::test]
async fn a_row_with_only_a_payload_is_delivered_with_the_documented_grants() {
    let outbox = Outbox::new().await;
    let name = outbox.db.name();
    outbox.db.revoke("ALL ON *").await;
    outbox.db.revoke_replication().await;
    let grants = documented("own-table.md", "sql", "REPLICATION");
    let grants = grants.replace("app.", "").replace("relay", name);
    outbox.db.execute(&grants).await;
    let relay = outbox.relay_without_polls().start().await;

    let insert = documented("own-table.md", "sql", "INSERT INTO outbox (payload)");
    outbox.db.execute(&insert).await;

    let state = outbox.wait_for_status(1, "SENT").await;
    assert_eq!((state.retry_count, state.last_error.as_str()), (0, ""));
    assert_eq!(outbox.bodies(), [r#"{"order": 17}"#]);
    assert_eq!(relay.metric("binlog_connected", &[]).await, 1.0);
}

#[tokio::test]
async fn migrate_is_safe_to_run_twice_and_from_several_places() {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    let command = outbox.relay();

    let outputs = join_all((0..6).map(|_| command.output(&["migrate"]))).await;

    let mut said: Vec<_> = outputs.into_iter().map(|output| output.expect_success().stdout).collect();
    said.sort();
    assert_eq!(said[0], "outbox: migrated to version 2\n");
    assert_eq!(said[1..], ["outbox: up to date\n"; 5]);

    outbox.insert("payload = 'kept'").await;
    command.output(&["migrate"]).await.expect_success();
    assert_eq!(outbox.count("payload = 'kept'").await, 1);

    outbox.db.execute("DROP TABLE outbox").await;
    command.output(&["migrate"]).await.expect_success();
    assert_eq!(outbox.count("TRUE").await, 0);
}

#[tokio::test]
async fn migrate_names_the_table_as_configured() {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    let command = outbox.relay_without_polls().set("outbox.table", "odd `name");
    assert!(refusal(&command).await.contains("outbox-relay migrate"));

    command.output(&["migrate"]).await.expect_success();
    let _relay = command.start().await;
    let insert = "INSERT INTO `odd ``name` (payload, ordering_key) VALUES ('a', 'k'), ('b', 'k')";
    outbox.db.execute(insert).await;

    outbox.hook.wait_for_requests(2).await;
    assert_eq!(outbox.bodies(), ["a", "b"]);
}

#[tokio::test]
async fn migrate_refuses_what_it_cannot_do_and_says_why() {
    let cases = [
        ("CREATE TABLE outbox (id INT PRIMARY KEY)", "is not the relay's"),
        ("REVOKE CREATE ON * FROM {user}", "needs CREATE"),
    ];
    for (setup, reason) in cases {
        let outbox = Outbox::without_table(&Mysql::shared().await).await;
        outbox.db.execute(&setup.replace("{user}", outbox.db.name())).await;
        let output = outbox.relay().output(&["migrate"]).await;
        assert!(output.code == Some(1) && output.stderr.contains(reason), "{output:?}");
    }

    let outbox = Outbox::new().await;
    outbox.db.execute("UPDATE outbox_relay_migrations SET version = version + 97").await;
    let output = outbox.relay().output(&["migrate"]).await;
    assert!(output.code == Some(1) && output.stderr.contains("newer release"), "{output:?}");
}

#[tokio::test]
async fn writers_may_be_in_any_time_zone() {
    let outbox = Outbox::new().await;
    let command = outbox.relay_without_polls().set("retry.ttl", "10m");
    let _relay = command.set("database.time_zone", "Asia/Seoul").start().await;
    let zones = ["-12:00", "-03:30", "+00:00", "+05:45", "+13:00"];

    for zone in zones {
        let sql = format!(
            "SET time_zone = '{zone}'; \
             INSERT INTO outbox (payload) VALUES ('now'); \
             INSERT INTO outbox (payload, deliver_at, expires_at) VALUES \
                 ('later', NOW() + INTERVAL 10 MINUTE, NULL), \
                 ('stale', NULL, NOW() - INTERVAL 1 SECOND), \
                 ('soon', NOW(6) + INTERVAL 0.3 SECOND, NOW() + INTERVAL 5 MINUTE)"
        );
        outbox.db.conn().await.query_drop(sql).await.unwrap();
    }

    outbox.wait_for_count("status = 'SENT' AND payload IN ('now', 'soon')", 2 * zones.len()).await;
    outbox.wait_for_count("status = 'EXPIRED' AND payload = 'stale'", zones.len()).await;
    assert_eq!(outbox.count("status = 'PENDING' AND last_error IS NULL").await, zones.len());
    assert_eq!(outbox.bodies().len(), 2 * zones.len());
}

#[tokio::test]
async fn a_second_insert_with_the_same_dedupe_key_does_nothing() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay_without_polls().start().await;
    let insert = documented("own-table.md", "sql", "ON DUPLICATE KEY");

    join_all((0..5).map(|_| outbox.db.execute(&insert))).await;
    outbox.wait_for_count("status = 'SENT'", 1).await;
    outbox.db.execute(&insert).await;
    outbox.db.execute(&insert.replace("order-17-paid", "ORDER-17-PAID")).await;

    outbox.wait_for_count("status = 'SENT'", 2).await;
    assert_eq!(outbox.count("TRUE").await, 2);
    assert_eq!(outbox.bodies().len(), 2);
}

#[tokio::test]
async fn a_scheduled_row_goes_at_its_time_without_a_poll_and_outlives_the_ttl_while_it_waits() {
    for binlog in [true, false] {
        let outbox = Outbox::new().await;
        // Older than the TTL already.
        let schedule = |seconds: f32| {
            format!(
                "payload = UNIX_TIMESTAMP(NOW(6)) + {seconds}, deliver_at = NOW(6) + INTERVAL {seconds} SECOND, \
                 created_at = NOW() - INTERVAL 7 MINUTE"
            )
        };
        let command = outbox.relay_without_polls().set("binlog.enabled", binlog).set("retry.ttl", "2m");
        outbox.insert(&schedule(2.5)).await;
        outbox.insert("payload = 'tomorrow', deliver_at = NOW() + INTERVAL 1 DAY").await;
        let _relay = command.start().await;
        if binlog {
            outbox.insert(&schedule(1.2).replace("7 MINUTE", "0 MINUTE")).await;
        }

        outbox.wait_for_count("status = 'SENT'", 1 + usize::from(binlog)).await;
        for request in outbox.hook.requests() {
            let due: SystemTime = UNIX_EPOCH + Duration::from_secs_f64(request.json().as_f64().unwrap());
            assert!(request.arrived_at >= due, "sent early");
        }
    }
}

#[tokio::test]
async fn a_scheduled_row_can_be_moved_as_documented() {
    let outbox = Outbox::new().await;
    let id = outbox.insert("id = 17, payload = 'a', deliver_at = NOW() + INTERVAL 1 DAY").await;
    let relay = outbox.relay().start().await;
    relay.wait_for_metric("scheduled_rows", &[], 1.0).await;
    assert_eq!(relay.metric("pending_rows", &[]).await, 0.0);

    let update = documented("own-table.md", "sql", "UPDATE outbox");
    outbox.db.execute(&update.replace("1 HOUR", "1 SECOND")).await;

    outbox.wait_for_status(id, "SENT").await;
}

#[tokio::test]
async fn expires_at_replaces_the_ttl_in_both_directions() {
    let outbox = Outbox::new().await;
    outbox.hook.script(|request| if request.body == "failing" { Reply::status(500) } else { Reply::ok() });
    let old = "created_at = NOW() - INTERVAL 2 DAY, next_retry_at = NOW()";
    let kept = outbox.insert(&format!("payload = 'kept', {old}, expires_at = NOW() + INTERVAL 1 HOUR")).await;
    let past_ttl = outbox.insert(&format!("payload = 'past the TTL', {old}")).await;
    let past_expiry = outbox.insert("payload = 'past its expiry', expires_at = NOW() - INTERVAL 1 SECOND").await;
    let failing = outbox.insert("payload = 'failing', expires_at = NOW() + INTERVAL 10 MINUTE").await;

    let _relay = outbox.relay().set("retry.backoff", r#"["1h"]"#).set("retry.ttl", "24h").start().await;

    outbox.wait_for_status(kept, "SENT").await;
    for id in [past_ttl, past_expiry, failing] {
        assert!(outbox.wait_for_status(id, "EXPIRED").await.last_error.starts_with("EXPIRED"));
    }
    let mut bodies = outbox.bodies();
    bodies.sort();
    assert_eq!(bodies, ["failing", "kept"]);
}

#[tokio::test]
async fn scheduled_rows_cost_a_poll_nothing() {
    let log = StatementLog::start().await;
    let outbox = Outbox::on(&log.server).await;
    outbox.insert_many(30_000, "payload, deliver_at", "n, NOW() + INTERVAL 3600 + n SECOND").await;
    log.record().await;

    let _relay = outbox.relay().set("poller.interval", "50ms").start().await;
    let id = outbox.insert("payload = 'now'").await;
    outbox.wait_for_status(id, "SENT").await;

    assert!(log.most_rows_examined(&outbox.db).await < 20);
}

#[tokio::test]
async fn the_stdout_config_prints_each_row_as_a_line_of_json() {
    let outbox = Outbox::new().await;
    let command = relay().without_fcm().config(shipped("config/stdout.toml"));
    let relay = command.database(&outbox.db).start().await;

    outbox
        .insert(r"payload = 'two\nlines', kind = 'NOTE', created_at = FROM_UNIXTIME(1700000000), next_retry_at = NOW()")
        .await;

    eventually("a line is printed", async || relay.stdout().ends_with('\n')).await;
    assert_eq!(relay.stdout(), "{\"id\":\"1-1700000000000000\",\"kind\":\"NOTE\",\"payload\":\"two\\nlines\"}\n");
    outbox.wait_for_status(1, "SENT").await;
}
