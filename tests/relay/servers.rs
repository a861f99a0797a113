//! What differs between servers and their settings. CI runs this module on every supported server.

use std::time::Duration;

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use futures_util::future::join_all;
use mysql_async::{Conn, prelude::Queryable};
use testkit::{Mysql, Proxy, Push, Relay, RelayCommand, Reply, Stack, Status, TestCertificate, eventually, seoul_now};

use crate::{
    outbox::Outbox,
    probes::*,
    support::{stack, stack_on},
};

/// On a server of its own, so that no other test's statement makes the relay look at the table.
async fn quiet_stack() -> (Stack, u64) {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let member = stack.db.add_member("token").await;
    (stack, member)
}

async fn session(stack: &Stack, setup: &str) -> Conn {
    let mut conn = stack.db.conn().await;
    conn.query_drop(setup).await.expect(setup);
    conn
}

/// Checks that the ids of rows are read which a session with these settings writes.
async fn assert_session_is_read(stack: &Stack, relay: &Relay, member: u64, setup: &str) {
    let mut conn = session(stack, setup).await;
    let write = async || Push::to(member).write(&mut conn).await.unwrap();
    assert_ids_are_read(relay, &stack.db, write).await;
}

fn connects(relay: &Relay) -> usize {
    relay.logs().matches("binlog connected").count()
}

#[tokio::test]
async fn the_binlog_is_read_with_gtids_on_or_off_and_any_row_image() {
    // Recent servers have GTIDs on by default.
    let stack = stack_on(&Mysql::dedicated().flag("--loose-gtid-mode=OFF").start().await).await;
    let member = stack.db.add_member("token").await;
    // A minimal image leaves this column out, and so moves the id.
    let shift = "ALTER TABLE notification_push_outbox ADD note INT NULL FIRST";
    stack.db.execute(shift).await;
    let relay = without_polling(&stack).start().await;

    let mut settings = vec![
        "SET binlog_row_image = FULL",
        "SET binlog_row_image = MINIMAL",
        "SET binlog_row_image = NOBLOB",
        "SET GLOBAL binlog_row_metadata = FULL",
        "SET GLOBAL binlog_checksum = NONE",
        "SET GLOBAL binlog_checksum = CRC32",
    ];
    if stack.db.server().is_mariadb() {
        // Its GTIDs cannot be turned off.
        settings.push("SET GLOBAL gtid_strict_mode = ON; SET gtid_domain_id = 7");
    } else {
        settings.push(
            "SET GLOBAL enforce_gtid_consistency = ON; SET GLOBAL gtid_mode = OFF_PERMISSIVE; \
             SET GLOBAL gtid_mode = ON_PERMISSIVE; SET GLOBAL gtid_mode = ON",
        );
        // Tagged GTIDs came with 8.3.
        if !stack.db.server().version().starts_with("8.0") {
            settings.push("SET gtid_next = 'AUTOMATIC:tag'");
        }
    }
    for setup in settings {
        println!("{setup}");
        assert_session_is_read(&stack, &relay, member, setup).await;
    }
    assert_eq!(connects(&relay), 1);

    relay.terminate().await;
    let started_with_gtids = without_polling(&stack).start().await;
    assert_fast_path(&started_with_gtids, &stack.db, member).await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn compressed_statement_logged_and_xa_transactions_go_without_the_poller() {
    let (stack, member) = quiet_stack().await;
    let db = &stack.db;
    let relay = without_polling(&stack).start().await;

    if db.server().is_mariadb() {
        // It compresses single events, which the relay answers with a poll.
        let setup = "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10";
        db.execute(setup).await;
        let_sweeps_end(&relay).await;
        sent_before_due(db, db.push(member).await).await;
        db.execute("SET GLOBAL log_bin_compress = OFF").await;
    } else {
        let mut conn = session(&stack, "SET binlog_transaction_compression = ON").await;
        // A single row is too small to be worth compressing.
        let batch = [Push::to_all(&[member; 50])];
        let write = async || Push::write_all(&batch, &mut conn).await.unwrap()[49];
        assert_ids_are_read(&relay, db, write).await;
        let compressed = "SELECT COUNT(*) FROM performance_schema.binary_log_transaction_compression_stats \
                          WHERE compression_type = 'ZSTD'";
        assert_eq!(db.value::<u64>(compressed).await, 1);
    }

    let mut conn = session(&stack, "SET binlog_format = STATEMENT").await;
    let_sweeps_end(&relay).await;
    sent_before_due(db, Push::to(member).write(&mut conn).await.unwrap()).await;

    let prepare = async |name: &str| {
        let mut conn = session(&stack, &format!("XA START '{name}'")).await;
        let id = Push::to(member).write(&mut conn).await.unwrap();
        let prepare = format!("XA END '{name}'; XA PREPARE '{name}'");
        conn.query_drop(prepare).await.unwrap();
        (conn, id)
    };
    let (mut kept, kept_id) = prepare("kept").await;
    let (mut undone, undone_id) = prepare("undone").await;
    sent_before_due(db, db.push(member).await).await;
    undone.query_drop("XA ROLLBACK 'undone'").await.unwrap();
    relay.wait_for_log("ids that stay locked are left to the poller").await;
    let_sweeps_end(&relay).await;
    assert!(stack.fcm.requests_for(kept_id).is_empty());
    kept.query_drop("XA COMMIT 'kept'").await.unwrap();
    sent_before_due(db, kept_id).await;
    assert!(stack.fcm.requests_for(undone_id).is_empty());
    assert_eq!(connects(&relay), 1);
}

#[tokio::test]
async fn a_savepoint_in_the_binlog_starts_no_poll() {
    let (stack, member) = quiet_stack().await;
    let relay = without_polling(&stack).start().await;
    let_sweeps_end(&relay).await;
    let unlogged = Push::to(member).write(&mut session(&stack, "SET sql_log_bin = 0").await).await.unwrap();

    let mut conn = session(&stack, "BEGIN; UPDATE member SET name = 'renamed'; savepoint nested").await;
    let id = Push::to(member).write(&mut conn).await.unwrap();
    conn.query_drop("COMMIT").await.unwrap();

    sent_before_due(&stack.db, id).await;
    assert_fast_path(&relay, &stack.db, member).await;
    assert!(stack.fcm.requests_for(unlogged).is_empty());
}

#[tokio::test]
async fn a_transaction_that_init_connect_begins_is_not_kept_open() {
    let (stack, _) = quiet_stack().await;
    stack
        .db
        .execute("SET GLOBAL autocommit = 0, GLOBAL init_connect = 'DO (SELECT COUNT(*) FROM notifications)'")
        .await;

    let _relay = stack.relay().start().await;

    // It waits for every transaction that has read the table.
    let alter = "SET lock_wait_timeout = 20; ALTER TABLE notifications COMMENT 'altered'";
    stack.db.conn().await.query_drop(alter).await.unwrap();
}

#[tokio::test]
async fn a_server_that_logs_only_statements_is_refused_at_the_start() {
    let server = Mysql::dedicated().flag("--binlog-format=STATEMENT");
    let stack = stack_on(&server.start().await).await;
    let member = stack.db.add_member("token").await;
    let id = stack.db.push(member).await;

    // InnoDB takes no write there from a READ COMMITTED session.
    let refused = stack.relay().output(&["run"]).await;
    assert_eq!(refused.code, Some(1));
    assert!(refused.stderr.contains("binlog_format"), "{refused:?}");

    stack.db.execute("SET GLOBAL binlog_format = MIXED").await;
    let relay = without_polling(&stack).start().await;
    sent_before_due(&stack.db, id).await;
    let_sweeps_end(&relay).await;
    let mut conn = stack.db.conn().await;
    sent_before_due(&stack.db, Push::to(member).write(&mut conn).await.unwrap()).await;
    assert_eq!(connects(&relay), 1);
}

#[tokio::test]
async fn rows_are_sent_after_the_binlogs_are_reset_with_the_relay_down_or_up() {
    let (stack, member) = quiet_stack().await;
    let (db, server) = (&stack.db, stack.db.server());
    let has_old_name = server.is_mariadb() || server.version().starts_with("8.0");
    let reset = match has_old_name {
        true => "RESET MASTER",
        false => "RESET BINARY LOGS AND GTIDS",
    };
    let first = without_polling(&stack).start().await;
    assert_fast_path(&first, db, member).await;
    first.terminate().await;

    let ids = db.bulk_insert(1200, |_| Push::to(member)).await;
    db.execute(reset).await;
    let relay = without_polling(&stack).start().await;
    sent_before_due(db, ids[1199]).await;
    assert_all_sent(&stack, &ids).await;

    let_sweeps_end(&relay).await;
    // MariaDB refuses to reset a log that is being read, unless the reader is gone first.
    db.execute(reset).await;
    let id = db.push(member).await;
    // MariaDB's stream may live on with no events. That shows only while the log grows.
    eventually("the row arrives", async || {
        db.add_members(1).await;
        stack.fcm.requests().iter().any(|request| request.id == id)
    })
    .await;
    sent_before_due(db, id).await;
    assert_fast_path(&relay, db, member).await;

    db.execute("FLUSH BINARY LOGS").await;
    assert_fast_path(&relay, db, member).await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn with_the_binlog_off_the_poller_delivers_and_a_warning_says_why() {
    let stack = stack_on(&Mysql::dedicated().without_binlog().start().await).await;
    drop(assert_poller_delivers(&stack, "binlog is off").await);
}

#[tokio::test]
async fn without_the_replication_grants_the_poller_delivers_until_they_are_given() {
    let stack = stack().await;
    stack.db.revoke_replication().await;
    let grants = "grant REPLICATION SLAVE and REPLICATION CLIENT";
    drop(assert_poller_delivers(&stack, grants).await);

    stack.db.grant("REPLICATION CLIENT ON *.*").await;
    let (relay, member) = assert_poller_delivers(&stack, grants).await;

    stack.db.grant("REPLICATION SLAVE ON *.*").await;
    relay.wait_for_metric("binlog_connected", &[], 1.0).await;
    assert_fast_path(&relay, &stack.db, member).await;
}

async fn assert_poller_delivers(stack: &Stack, reason: &str) -> (Relay, u64) {
    let member = stack.db.add_member("token").await;
    let relay = stack.relay().start().await;
    let warning = relay.wait_for_log("the poller alone").await;
    assert!(warning.contains("WARN") && warning.contains(reason), "{warning}");
    sent_before_due(&stack.db, stack.db.push(member).await).await;
    assert_eq!(relay.metric("binlog_connected", &[]).await, 0.0);
    (relay, member)
}

#[tokio::test]
async fn the_fast_path_goes_on_when_the_table_is_altered_or_swapped_under_load() {
    let (stack, member) = quiet_stack().await;
    let db = &stack.db;
    let relay = without_polling(&stack).start().await;
    let changes = [
        "ALTER TABLE notification_push_outbox ADD note VARCHAR(10) NULL",
        "ALTER TABLE notification_push_outbox ADD shard BIGINT NOT NULL DEFAULT 1 FIRST",
        "ALTER TABLE notification_push_outbox DROP shard, DROP note",
        "ALTER TABLE notification_push_outbox FORCE",
        // The cut-over of an online schema change: writers wait while the copy is completed and renamed.
        "CREATE TABLE shadow LIKE notification_push_outbox; \
         ALTER TABLE shadow ADD tenant INT NULL FIRST; \
         LOCK TABLES notification_push_outbox WRITE, shadow WRITE; \
         INSERT INTO shadow SELECT NULL, notification_push_outbox.* FROM notification_push_outbox; \
         ALTER TABLE notification_push_outbox RENAME old; \
         ALTER TABLE shadow RENAME notification_push_outbox; \
         UNLOCK TABLES",
    ];
    let mut ids = Vec::new();
    for change in changes {
        println!("{change}");
        let write = async {
            let mut conn = db.conn().await;
            while ids.len() % 40 != 39 {
                // The application's own insert fails in the moment between the two renames.
                ids.extend(Push::to(member).write(&mut conn).await);
            }
            ids.push(db.push(member).await);
        };
        tokio::join!(write, db.execute(change));
        assert_fast_path(&relay, db, member).await;
    }
    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
    assert_eq!(connects(&relay), 1);
}

#[tokio::test]
async fn huge_and_exotic_rows_of_other_tables_do_not_disturb_the_stream() {
    let server = Mysql::dedicated().flag("--max-allowed-packet=64M");
    let stack = stack_on(&server.start().await).await;
    let member = stack.db.add_member("token").await;
    let relay = without_polling(&stack).start().await;

    let others = "CREATE TABLE other (span TIME(3), place POINT, document JSON, bytes LONGBLOB); \
        INSERT INTO other VALUES ('-00:00:01.5', POINT(1, 2), '[1]', REPEAT('x', 10000000)); \
        CREATE DATABASE elsewhere; \
        CREATE TABLE elsewhere.notification_push_outbox (span TIME); \
        INSERT INTO elsewhere.notification_push_outbox VALUES ('-838:00:00')";
    stack.db.execute(others).await;

    assert_fast_path(&relay, &stack.db, member).await;
    assert_eq!(connects(&relay), 1);
}

#[tokio::test]
async fn the_stream_starts_again_past_an_event_that_is_too_large_and_misses_no_row() {
    let outbox = Outbox::on(&Mysql::dedicated().flag("--max-allowed-packet=64M").start().await).await;
    let db = &outbox.db;
    db.execute("CREATE TABLE other (bytes LONGBLOB); ALTER TABLE outbox MODIFY payload LONGTEXT NOT NULL").await;
    let relay = outbox.relay_without_polls().set("message.max_bytes", 30_000_000).start().await;
    let beside = "BEGIN; INSERT INTO other VALUES (REPEAT('x', 20000000)); INSERT INTO outbox SET payload = 1; COMMIT";
    let mut writes = vec![beside.to_owned()];
    if !db.server().is_mariadb() {
        writes.push(format!("SET binlog_transaction_compression = ON; {beside}"));
    }
    writes.push("INSERT INTO outbox SET payload = REPEAT('1', 20000000)".to_owned());
    let restarts = || relay.logs().matches("too large to read").count();

    for (count, write) in (1..).zip(writes) {
        relay.wait_for_metric("binlog_connected", &[], 1.0).await;
        let before = restarts();

        db.conn().await.query_drop(write).await.unwrap();

        outbox.wait_for_count("status = 'SENT' AND updated_at < created_at + INTERVAL 50 SECOND", count).await;
        assert!(restarts() > before, "write {count}");
    }
    assert_eq!(outbox.hook.requests().last().unwrap().body.len(), 20_000_000);
}

#[tokio::test]
async fn two_pollers_split_a_backlog_without_sorting_it() {
    const ROWS: usize = 4000;
    let (stack, member) = quiet_stack().await;
    let counter = async |name: &str| {
        let show = format!("SHOW GLOBAL STATUS LIKE '{name}'");
        stack.db.value::<(String, usize)>(&show).await.1
    };
    let command = stack.relay().set("binlog.enabled", false);
    let command = command.set("dispatch.rate_limit", 800);
    let relays = [command.start().await, command.start().await];
    let sorted_before = counter("Sort_rows").await;

    let ids = stack.db.commit_all(&vec![due_push(member); ROWS]).await;
    stack.fcm.wait_for_requests(ROWS).await;

    // Sorting the backlog for each claim would come to hundreds of thousands.
    assert!(counter("Sort_rows").await - sorted_before < ROWS);
    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
    for relay in relays {
        assert!(relay.metric("dispatch_total", &[]).await > 0.0);
    }
}

fn with_parameters(stack: &Stack, parameters: &str) -> RelayCommand {
    let url = format!("{}?{parameters}", stack.db.url());
    without_polling(stack).set("database.url", url)
}

async fn assert_refused(command: RelayCommand, reason: &str) {
    let output = command.output(&["run"]).await;
    assert_eq!(output.code, Some(1), "{output:?}");
    assert!(output.stderr.contains(reason), "{output:?}");
}

#[tokio::test]
async fn each_tls_mode_is_honoured_for_sql_and_binlog_or_refused() {
    let ours = TestCertificate::for_names(&["127.0.0.1"]);
    let server = Mysql::dedicated()
        .flag(format!("--ssl-ca={}", ours.ca_file().display()))
        .flag(format!("--ssl-cert={}", ours.certificate_file().display()))
        .flag(format!("--ssl-key={}", ours.key_file().display()));
    let stack = stack_on(&server.start().await).await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let require = async |what| db.execute(&format!("ALTER USER {} REQUIRE {what}", db.name())).await;
    let delivers = async |parameters: &str| {
        let relay = with_parameters(&stack, parameters).start().await;
        assert_fast_path(&relay, db, member).await;
        relay.terminate().await;
    };
    let verify = |ca: &TestCertificate| format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={}", ca.ca_file().display());

    // From here on, whatever connection works is encrypted.
    require("SSL").await;
    for parameters in ["ssl-mode=PREFERRED", "ssl-mode=REQUIRED", &verify(&ours)] {
        delivers(parameters).await;
    }

    let stranger = TestCertificate::for_names(&["127.0.0.1"]);
    let ignored_ca = verify(&ours).replace("VERIFY_IDENTITY", "REQUIRED");
    for (parameters, reason) in [
        ("ssl-mode=DISABLED", "cannot log in"),
        ("ssl-mode=VERIFY_IDENTITY", "TLS to MySQL failed"),
        (&verify(&stranger), "TLS to MySQL failed"),
        ("ssl-mode=VERIFY_CA", "add ssl-ca"),
        (&ignored_ca, "would ignore ssl-ca"),
        ("ssl-mode=STRICT", "unknown ssl-mode"),
    ] {
        assert_refused(with_parameters(&stack, parameters), reason).await;
    }
    let other_name = format!("{}?{}", db.url(), verify(&ours)).replace("@127.0.0.1", "@localhost");
    let other_name = stack.relay().set("database.url", other_name);
    assert_refused(other_name, "TLS to MySQL failed").await;

    require("X509").await;
    assert_refused(with_parameters(&stack, &verify(&ours)), "cannot log in").await;
    let (certificate, key) = (ours.certificate_file(), ours.key_file());
    let identity = format!("ssl-cert={}&ssl-key={}", certificate.display(), key.display());
    delivers(&format!("{}&{identity}", verify(&ours))).await;
}

#[tokio::test]
async fn a_server_without_tls_takes_the_password_but_never_satisfies_required() {
    // MariaDB has no TLS unless it is given a certificate, and MySQL none without a protocol version.
    let server = match Mysql::shared().await.is_mariadb() {
        true => Mysql::dedicated(),
        false => Mysql::dedicated().flag("--tls-version="),
    };
    let stack = stack_on(&server.start().await).await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let plugin = format!("SELECT plugin FROM mysql.user WHERE user = '{}'", db.name());
    let expected = match db.server().is_mariadb() {
        true => "mysql_native_password",
        false => "caching_sha2_password",
    };
    assert_eq!(db.value::<String>(&plugin).await, expected);

    for mode in ["ssl-mode=REQUIRED", "ssl-mode=VERIFY_IDENTITY"] {
        assert_refused(with_parameters(&stack, mode), "the server has none").await;
    }
    for mode in ["ssl-mode=DISABLED", "ssl-mode=PREFERRED"] {
        // Empties the server's cache, so that the login needs the whole RSA exchange.
        db.execute("FLUSH PRIVILEGES").await;
        let relay = with_parameters(&stack, mode).start().await;
        assert_fast_path(&relay, db, member).await;
        relay.terminate().await;
    }
}

#[tokio::test]
async fn no_global_setting_changes_the_outcome_and_an_idle_relay_keeps_no_transaction() {
    let (stack, member) = quiet_stack().await;
    let db = &stack.db;
    let dead = db.add_member("dead").await;
    stack.fcm.always_reply_to("dead", Reply::unregistered());
    let awkward = r#"it's a "back\slash" 한글"#;
    let failure = Reply::fcm_error(400, Some("INVALID_ARGUMENT"), awkward);
    let refused = db.add_member("refused").await;
    stack.fcm.always_reply_to("refused", failure);
    // The test's own connections are opened first, and keep the ordinary settings.
    join_all((0..8).map(|_| db.execute("DO SLEEP(0.2)"))).await;
    let dialect = if db.server().is_mariadb() { "ORACLE,EMPTY_STRING_IS_NULL" } else { "TIME_TRUNCATE_FRACTIONAL" };
    db.execute(&format!(
        "SET GLOBAL sql_mode = 'ANSI,TRADITIONAL,NO_BACKSLASH_ESCAPES,HIGH_NOT_PRECEDENCE,{dialect}', \
         GLOBAL time_zone = '-03:30', GLOBAL wait_timeout = 1, GLOBAL interactive_timeout = 1, \
         GLOBAL autocommit = 0, GLOBAL completion_type = 'CHAIN', GLOBAL sql_safe_updates = 1, \
         GLOBAL sql_select_limit = 1, GLOBAL max_join_size = 1, GLOBAL sql_auto_is_null = 1, \
         GLOBAL character_set_server = latin1, GLOBAL init_connect = 'SET NAMES latin1'; \
         SET GLOBAL TRANSACTION ISOLATION LEVEL SERIALIZABLE"
    ))
    .await;

    // The writer is in Seoul, the server in Newfoundland and the relay in Los Angeles.
    let command = without_polling(&stack).env("TZ", "America/Los_Angeles");
    let relay = command.set("retry.backoff", r#"["300ms"]"#).start().await;
    stack.fcm.reply_to("token", [Reply::third_party_auth_error()]);
    let ids = db.commit_all(&[Push::to_all(&[member, dead, refused])]).await;
    let retried = db.wait_for_status(ids[0], Status::Sent).await;
    assert_eq!(retried.retry_count, 1);
    assert!((retried.created_at..seoul_now() + TimeDelta::seconds(1)).contains(&retried.updated_at));
    assert!(stack.fcm.requests_for(ids[0])[1].data["body"].contains("우산"));
    db.wait_for_status(ids[1], Status::Failed).await;
    assert_eq!(db.token_of(dead).await, None);
    let failed = db.wait_for_status(ids[2], Status::Failed).await;
    assert!(failed.error().contains(awkward), "{failed:?}");

    // Longer than the server's wait_timeout and the relay's own.
    let oldest = "SELECT IFNULL(MAX(TIMESTAMPDIFF(SECOND, trx_started, NOW())), 0) FROM information_schema.innodb_trx";
    for _ in 0..7 {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(db.value::<i64>(oldest).await < 5);
    }
    assert_fast_path(&relay, db, member).await;
    assert_eq!(connects(&relay), 1);
    assert!(!relay.logs().contains("lost MySQL"));
}

/// A server whose clock stands still, for the relay's sessions, at whatever it was last set to.
struct StoppedClock {
    stack: Stack,
    proxy: Proxy,
}

impl StoppedClock {
    const ZONE: chrono_tz::Tz = chrono_tz::America::New_York;

    /// Returns what a wall clock shows then.
    async fn set(&self, time: DateTime<Utc>) -> NaiveDateTime {
        let set = format!("SET GLOBAL init_connect = 'SET timestamp = {}'", time.timestamp());
        self.stack.db.execute(&set).await;
        self.proxy.cut_all();
        time.with_timezone(&Self::ZONE).naive_local()
    }

    /// Returns once the poller has taken what is due at `now`.
    async fn poll(&self, member: u64, now: NaiveDateTime) {
        let due = Push::to(member).created_at(now).next_retry_at(now);
        let id = self.stack.db.commit(due.retry_count(1).last_error("TIMEOUT")).await;
        self.stack.db.wait_for_status(id, Status::Sent).await;
    }
}

#[tokio::test]
async fn a_retry_across_a_daylight_saving_change_is_neither_early_nor_expired() {
    let (stack, bystander) = quiet_stack().await;
    let proxy = Proxy::to(stack.db.server().address());
    let clock = StoppedClock { stack, proxy };
    let Stack { db, fcm, .. } = &clock.stack;
    let member = db.add_member("retried").await;
    let command = via(clock.stack.relay(), db, clock.proxy.address())
        .set("database.time_zone", StoppedClock::ZONE)
        .set("binlog.enabled", false)
        .set("poller.interval", "50ms")
        .set("retry.backoff", r#"["2m"]"#);

    for change in ["2024-03-10T07:00:00Z", "2024-11-03T06:00:00Z"] {
        let change: DateTime<Utc> = change.parse().unwrap();
        let before = clock.set(change - TimeDelta::seconds(20)).await;
        let relay = command.start().await;
        fcm.reply_to("retried", [Reply::third_party_auth_error()]);
        let id = db.commit(Push::to(member).created_at(before)).await;
        db.wait_for_row(id, "it has failed", |row| row.last_error.is_some()).await;
        clock.poll(bystander, before).await;

        let too_early = clock.set(change + TimeDelta::seconds(30)).await;
        clock.poll(bystander, too_early).await;
        assert_eq!(fcm.requests_for(id).len(), 1, "early across {change}");

        clock.set(change + TimeDelta::seconds(150)).await;
        assert_eq!(db.wait_for_status(id, Status::Sent).await.retry_count, 1);
        eventually("the relay is ready", async || relay.is_ready().await).await;
        relay.terminate().await;
    }
}
