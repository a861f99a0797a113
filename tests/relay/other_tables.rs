//! Tables that an application made its own way.

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{Mysql, RelayCommand, Reply, eventually};

use crate::outbox::{Outbox, documented, refusal};

const TABLE: &str = "CREATE TABLE outbox (
    payload TEXT,
    id BIGINT NOT NULL,
    status VARCHAR(10) NOT NULL DEFAULT 'PENDING',
    retry_count INT NOT NULL DEFAULT 0,
    next_retry_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    last_error VARCHAR(200) NULL,
    created_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    PRIMARY KEY (id),
    KEY due (status, next_retry_at))";

/// [`TABLE`] after these alterations, and a relay that retries at once and never polls by itself.
async fn table_with(alterations: &str) -> (Outbox, RelayCommand) {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    let sql = format!("SET sql_mode = ''; {TABLE}; ALTER TABLE outbox {alterations}");
    outbox.db.conn().await.query_drop(sql).await.unwrap();
    let command = outbox.relay_without_polls().set("outbox.columns.id", "id");
    (outbox, command.set("retry.backoff", r#"["10ms"]"#))
}

/// Fails each body's first request.
fn fail_once(outbox: &Outbox) {
    let mut seen = std::collections::HashSet::new();
    outbox.hook.script(move |request| Reply::status(if seen.insert(request.body.clone()) { 500 } else { 200 }));
}

#[tokio::test]
async fn the_documented_table_works_with_its_own_names_and_status_words() {
    let outbox = Outbox::without_table(&Mysql::shared().await).await;
    outbox.db.execute(&documented("other-tables.md", "sql", "CREATE TABLE")).await;
    let config = outbox.write_file("relay.toml", &documented("other-tables.md", "toml", "[outbox]"));
    let command =
        outbox.relay_without_polls().config(config).set("retry.backoff", r#"["10ms"]"#).set("retry.ttl", "10m");
    assert!(command.output(&["migrate"]).await.expect_success().stdout.contains("left as it is"));
    outbox.hook.script(|request| Reply::status(if request.json()["ok"] == true { 200 } else { 500 }));
    let _relay = command.start().await;

    let insert = r#"INSERT INTO events (body, state, created, run_at) VALUES
        ('{"ok": true}', 'queued', UTC_TIMESTAMP(), UTC_TIMESTAMP()),
        ('{"ok": false}', 'queued', UTC_TIMESTAMP(), UTC_TIMESTAMP()),
        ('{"ok": true}', 'queued', UTC_TIMESTAMP() - INTERVAL 20 MINUTE, UTC_TIMESTAMP()),
        ('{"ok": true}', 'draft', UTC_TIMESTAMP(), UTC_TIMESTAMP())"#;
    outbox.db.execute(insert).await;

    let states = async || outbox.db.query::<String>("SELECT state FROM events ORDER BY event_id").await;
    eventually("every row has ended", async || states().await == ["done", "dead", "dead", "draft"]).await;
    assert_eq!(outbox.bodies().len(), 3);
}

#[tokio::test]
async fn every_kind_of_id_comes_through_the_binlog_and_is_the_webhook_id() {
    const UUID: &str = "0190f3a2-7c1e-7b3a-9f00-5d2c8e6a1b00";
    let hex = UUID.replace('-', "");
    let (quoted_uuid, hex_literal) = (format!("'{UUID}'"), format!("x'{hex}'"));
    let cases = [
        ("INT", "-2147483648", "-2147483648"),
        ("MEDIUMINT", "-5", "-5"),
        ("TINYINT UNSIGNED", "255", "255"),
        ("MEDIUMINT UNSIGNED", "16777215", "16777215"),
        ("INT UNSIGNED", "4294967295", "4294967295"),
        ("INT(6) UNSIGNED ZEROFILL", "7", "7"),
        ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"),
        ("CHAR(36)", &quoted_uuid, UUID),
        ("CHAR(36) CHARACTER SET ascii", &quoted_uuid, UUID),
        ("VARCHAR(100)", r"'a.''\\한'", "a%2E%27%5C%ED%95%9C"),
        ("BINARY(16)", &hex_literal, &hex),
        ("VARBINARY(16)", "x'00ff2700'", "00ff2700"),
    ];
    // The relay cannot read these out of the binlog, which then only makes it poll.
    let mut polled = vec![("VARCHAR(20) CHARACTER SET latin1", "'é'", "%C3%A9")];
    if Mysql::shared().await.is_mariadb() {
        polled.push(("UUID", &quoted_uuid, UUID));
    }
    let run = async |(definition, literal, shown): (&str, &str, &str), trigger| {
        let (outbox, command) = table_with(&format!("MODIFY id {definition} NOT NULL")).await;
        let relay = command.start().await;

        // A poll may win the row now and then: they follow a start, and other tests' statements.
        eventually(definition, async || {
            outbox.db.execute("DELETE FROM outbox").await;
            outbox.hook.reply_next([Reply::status(500)]);
            outbox.insert(&format!("id = {literal}, payload = 'a'")).await;
            outbox.wait_for_count("status = 'SENT' AND retry_count = 1", 1).await;
            relay.metric("dispatch_total", &[("trigger", trigger), ("outcome", "retry")]).await > 0.0
        })
        .await;
        let sent = outbox.hook.requests()[1].header("webhook-id").unwrap().to_owned();
        // A number can be handed out again, so its row's time follows it.
        let id = if definition.contains("INT") { sent.rsplit_once('-').unwrap().0 } else { &sent };
        assert_eq!(id, shown);
    };
    let read = cases.map(|case| run(case, "binlog"));
    join_all(read.into_iter().chain(polled.into_iter().map(|case| run(case, "poller")))).await;
}

#[tokio::test]
async fn loose_columns_go_through_a_retry() {
    let cases = [
        "MODIFY next_retry_at DATETIME NULL, MODIFY retry_count INT NULL, MODIFY updated_at DATETIME NULL",
        "MODIFY next_retry_at TIMESTAMP NULL, MODIFY created_at TIMESTAMP NULL, MODIFY last_error TEXT",
        "MODIFY next_retry_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, \
         MODIFY created_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, \
         MODIFY updated_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP",
        "MODIFY next_retry_at DATETIME(3) NULL, MODIFY retry_count TINYINT UNSIGNED NOT NULL DEFAULT 0, \
         MODIFY status CHAR(10) CHARACTER SET latin1 DEFAULT 'pending', MODIFY last_error VARCHAR(50) CHARACTER SET latin1",
        "MODIFY next_retry_at DATETIME NOT NULL DEFAULT '0000-00-00', MODIFY updated_at DATETIME NOT NULL DEFAULT '0000-00-00'",
    ];
    let run = async |alterations| {
        let (outbox, command) = table_with(alterations).await;
        fail_once(&outbox);
        let insert = async |id: u32| {
            let sql = format!("SET sql_mode = ''; INSERT INTO outbox (id, payload) VALUES ({id}, {id})");
            outbox.db.conn().await.query_drop(sql).await.unwrap();
        };
        insert(1).await;
        let _relay = command.set("database.time_zone", "America/New_York").start().await;
        outbox.wait_for_count("status = 'SENT'", 1).await;
        insert(2).await;

        let done = "status = 'SENT' AND retry_count = 1 AND last_error IS NULL";
        eventually(alterations, async || outbox.count(done).await == 2).await;
        assert_eq!(outbox.bodies().len(), 4, "{alterations}");
    };
    join_all(cases.map(run)).await;
}

#[tokio::test]
async fn a_status_can_be_a_number() {
    let (outbox, mut command) = table_with("MODIFY status TINYINT NOT NULL DEFAULT 0").await;
    for (status, number) in [("pending", 0), ("sent", 1), ("failed", -1), ("expired", -1)] {
        command = command.set(&format!("outbox.statuses.{status}"), format!("\"{number}\""));
    }
    outbox.hook.script(|request| Reply::status(if request.body == "good" { 200 } else { 422 }));
    let _relay = command.start().await;

    outbox.db.execute("INSERT INTO outbox (id, payload) VALUES (1, 'good'), (2, 'bad')").await;

    outbox.wait_for_count("(id, status) IN ((1, 1), (2, -1))", 2).await;
}

#[tokio::test]
async fn an_applications_table_can_order_schedule_expire_and_route() {
    let (outbox, mut command) = table_with(
        "ADD account VARCHAR(20), ADD send_at DATETIME, ADD until DATETIME, ADD target VARCHAR(20), \
         ADD KEY (status, account), ADD KEY (status, target, next_retry_at)",
    )
    .await;
    for (key, column) in
        [("ordering_key", "account"), ("deliver_at", "send_at"), ("expires_at", "until"), ("destination", "target")]
    {
        command = command.set(&format!("outbox.columns.{key}"), column);
    }
    outbox.hook.reply_next([Reply::status(500)]);
    let _relay = command.start().await;

    // The column's collation makes 'a' and 'A' one key.
    let insert = "INSERT INTO outbox (id, payload, account, send_at, until, target) VALUES
        (1, 'first', 'a', UTC_TIMESTAMP() + INTERVAL 1 SECOND, NULL, NULL),
        (2, 'stale', 'a', NULL, UTC_TIMESTAMP() - INTERVAL 1 SECOND, NULL),
        (3, 'second', 'A', NULL, NULL, 'default'),
        (4, 'tomorrow', NULL, UTC_TIMESTAMP() + INTERVAL 1 DAY, NULL, NULL)";
    outbox.db.execute(insert).await;

    outbox.wait_for_status(3, "SENT").await;
    assert_eq!(outbox.state(2).await.status, "EXPIRED");
    assert_eq!(outbox.bodies(), ["first", "first", "second"]);
}

#[tokio::test]
async fn rows_go_in_order_under_any_type_of_key() {
    let cases = [
        ("BIGINT", "9007199254740992", "9007199254740993"),
        ("BINARY(3)", "x'ff0027'", "x'ff5c'"),
        ("CHAR(4) CHARSET latin1", "'é'", "'ø'"),
        ("VARCHAR(9) CHARSET utf8mb4 COLLATE utf8mb4_bin", "'키'", "'it''s'"),
    ];
    let in_order = async |(key_type, one, other): (&str, &str, &str)| {
        let alterations = format!("MODIFY id VARCHAR(9) NOT NULL, ADD account {key_type}, ADD KEY (status, account)");
        let (outbox, command) = table_with(&alterations).await;
        fail_once(&outbox);
        let _relay = command.set("outbox.columns.ordering_key", "account").start().await;

        // By the ids' collation, 'a' comes before 'B'.
        let rows = format!(
            "('c', 'c', {one}), ('B', 'B', {one}), ('a', 'a', {one}), ('y', 'y', {other}), ('z', 'z', {other})"
        );
        outbox.db.execute(&format!("INSERT INTO outbox (id, payload, account) VALUES {rows}")).await;

        outbox.wait_for_count("status = 'SENT'", 5).await;
        let (ones, others): (Vec<_>, Vec<_>) = outbox.bodies().into_iter().partition(|body| **body < *"y");
        assert_eq!([ones.concat(), others.concat()], ["aaBBcc", "yyzz"], "{key_type}");
    };
    join_all(cases.map(in_order)).await;
}

#[tokio::test]
async fn an_index_that_only_starts_with_the_needed_columns_will_do() {
    const ROWS: usize = 2500;
    let (outbox, command) = table_with(
        "ADD account INT, ADD other INT, DROP KEY due, ADD KEY (status, next_retry_at, other, retry_count), \
         ADD KEY (status, account, other), ADD KEY (status, created_at, other)",
    )
    .await;
    // Every row has the same times, and the index orders them against their ids. Half of them have a head start.
    let values =
        "n, n, IF(n < 20, 1, NULL), NULLIF(-n % 7, -3), NOW() + INTERVAL n DIV 1250 MINUTE, NOW() - INTERVAL 1 SECOND";
    outbox.insert_many(ROWS, "id, payload, account, other, next_retry_at, created_at", values).await;
    let command = command.set("outbox.columns.ordering_key", "account").set("poller.head_start", "60s");
    let _relay = command.start().await;

    outbox.wait_for_count("status = 'SENT' AND updated_at < created_at + INTERVAL 55 SECOND", ROWS).await;
    let numbers: Vec<usize> = outbox.bodies().iter().map(|body| body.parse().unwrap()).collect();
    assert_eq!(numbers.len(), ROWS);
    assert!(numbers.into_iter().filter(|n| *n < 20).is_sorted());

    outbox.db.execute("UPDATE outbox SET created_at = '2020-01-01', updated_at = created_at").await;
    command.set("retention.batch_size", 70).output(&["purge"]).await.expect_success();
    assert_eq!(outbox.count("TRUE").await, 0);
}

#[tokio::test]
async fn a_table_that_cannot_work_is_refused_with_the_reason() {
    let cases = [
        ("RENAME TO other", None, "check outbox.table"),
        ("ENGINE = MyISAM", None, "ENGINE = InnoDB"),
        ("DROP last_error", None, "`last_error` (outbox.columns.last_error)"),
        ("DROP PRIMARY KEY", None, "whole primary key"),
        ("DROP PRIMARY KEY, ADD PRIMARY KEY (id, created_at)", None, "whole primary key"),
        ("MODIFY id DECIMAL(20) NOT NULL", None, "must be an integer, CHAR"),
        ("MODIFY status ENUM('PENDING', 'SENT', 'FAILED')", None, "set outbox.statuses.expired"),
        ("MODIFY status CHAR(4)", None, "cannot hold the status \"PENDING\""),
        ("MODIFY status TINYINT", None, "cannot hold the status"),
        ("MODIFY retry_count VARCHAR(5)", None, "must be an integer"),
        ("DROP retry_count, ADD retry_count INT AS (id + 1) STORED", None, "generated"),
        ("MODIFY last_error VARCHAR(200) NOT NULL", None, "must allow NULL"),
        ("MODIFY last_error VARCHAR(20)", None, "at least 50 characters"),
        ("MODIFY next_retry_at BIGINT", None, "DATETIME or a TIMESTAMP"),
        ("MODIFY created_at TIMESTAMP NULL ON UPDATE CURRENT_TIMESTAMP", None, "ON UPDATE"),
        ("DROP KEY due", None, "ADD INDEX (`status`, `next_retry_at`)"),
        ("DROP payload", None, "message.load does not run"),
        ("ADD k CHAR(9)", Some(("outbox.columns.ordering_key", "k")), "ADD INDEX (`status`, `k`)"),
        ("ADD d CHAR(9)", Some(("outbox.columns.destination", "d")), "ADD INDEX (`status`, `d`, `next_retry_at`)"),
        (
            "ADD d INT, ADD KEY (status, d, next_retry_at)",
            Some(("outbox.columns.destination", "d")),
            "must be CHAR or VARCHAR",
        ),
        ("FORCE", Some(("outbox.columns.updated_at", "created_at")), "a column of its own"),
        ("FORCE", Some(("outbox.statuses.sent", "PENDING")), "may share a word"),
        ("FORCE", Some(("message.load", "SELECT id, payload FROM outbox")), "has no `:ids`"),
        ("FORCE", Some(("webhooks.second.url", "http://127.0.0.1/")), "no column chooses"),
    ];
    for (alterations, setting, reason) in cases {
        let (_outbox, command) = table_with(alterations).await;
        let command = setting.into_iter().fold(command, |command, (key, value)| command.set(key, value));
        let error = refusal(&command).await;
        assert!(error.contains(reason), "{alterations}: {error}");
    }
}
