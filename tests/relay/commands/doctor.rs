//! `doctor`.

use std::time::Duration;

use chrono::TimeDelta;
use serde_json::Value;
use testkit::{Database, Mysql, Push, RelayCommand, Reply, ReservedPort, Status, seoul_now};

use super::{
    run,
    tables::{Fixture, LAYOUTS},
};
use crate::{
    outbox::{Outbox, transfers},
    support::{locking, outbox_row, stack, stack_on},
};

#[derive(Debug)]
pub struct Report {
    code: i32,
    checks: Vec<Value>,
}

pub async fn doctor(relay: &RelayCommand) -> Report {
    let output = run(relay, "doctor --json").await;
    assert!(!(output.stdout.clone() + &output.stderr).contains(Database::PASSWORD));
    Report { code: output.code.unwrap(), checks: output.json()["checks"].as_array().unwrap().clone() }
}

impl Report {
    /// The fix of the finding at that level whose detail holds `text`.
    #[track_caller]
    pub fn finds(&self, level: &str, check: &str, text: &str) -> &str {
        let is_it = |finding: &&Value| {
            finding["level"] == level && finding["check"] == check && finding["detail"].as_str().unwrap().contains(text)
        };
        let finding = self.checks.iter().find(is_it);
        finding.unwrap_or_else(|| panic!("no {level} of {check} with {text:?}: {self:#?}"))["fix"]
            .as_str()
            .unwrap_or("")
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.code, 0, "{self:#?}");
    }

    /// Runs each fix that is SQL, as an operator would paste it.
    async fn paste_fixes(&self, db: &Database) {
        let fixes = self.checks.iter().filter_map(|finding| finding["fix"].as_str());
        for fix in fixes.filter(|fix| fix.ends_with(';') || fix.starts_with("SET ")) {
            db.execute(fix).await;
        }
    }
}

#[tokio::test]
async fn the_rental_set_up_passes_with_its_own_grants_and_nothing_changes_or_waits() {
    let stack = stack().await;
    let (member, tokenless) = (stack.db.add_member("token").await, stack.db.add_member(None).await);
    let old = Push::to(member).status(Status::Sent).aged(Duration::from_secs(40 * 86_400));
    let ids = stack.db.commit_all(&[old, Push::to(tokenless), Push::to(member)]).await;
    let before = stack.db.rows().await;
    let _held = (locking(&stack.db, &outbox_row(ids[0])).await, locking(&stack.db, "member").await);

    let report = doctor(&stack.relay()).await;

    report.assert_clean();
    let passed: Vec<_> = report.checks.iter().filter(|one| one["level"] == "ok").map(|one| &one["check"]).collect();
    let expected = "connection,tls,clock,binlog format,binlog,grants,table,purge,purge index,time zone,load query,\
                    clear token,ttl,retention,templates,key of fcm,destination fcm";
    assert_eq!(passed, expected.split(',').collect::<Vec<_>>());
    assert_eq!(stack.db.rows().await, before);
    assert_eq!((stack.fcm.validations().len(), stack.fcm.requests().len()), (1, 0));
}

#[tokio::test]
async fn the_grant_that_it_prints_mends_each_missing_one() {
    let stack = stack().await;
    for (revoked, level, check, granted) in [
        ("REPLICATION SLAVE ON *.*", "warning", "binlog", "REPLICATION SLAVE"),
        ("REPLICATION CLIENT ON *.*", "warning", "binlog", "REPLICATION CLIENT"),
        ("DELETE ON notification_push_outbox", "error", "grants", "GRANT DELETE ON"),
        ("UPDATE ON notification_push_outbox", "error", "grants", "GRANT UPDATE ON"),
        ("ALL ON notification_push_outbox", "error", "grants", "GRANT SELECT, UPDATE, DELETE ON"),
        ("SELECT (fcm_token) ON member", "error", "load query", "GRANT SELECT (`fcm_token`) ON"),
        ("UPDATE (fcm_token) ON member", "error", "clear token", "GRANT UPDATE (`fcm_token`) ON"),
        ("SELECT (member_id) ON member", "error", "purge", "GRANT SELECT (`member_id`) ON"),
        ("SELECT ON notifications", "error", "load query", "GRANT SELECT ON"),
    ] {
        stack.db.revoke(revoked).await;

        let report = doctor(&stack.relay()).await;

        assert!(report.finds(level, check, "").contains(granted), "{revoked}: {report:#?}");
        assert_eq!(report.code, if level == "error" { 1 } else { 4 }, "{revoked}");
        report.paste_fixes(&stack.db).await;
        doctor(&stack.relay()).await.assert_clean();
    }
}

#[tokio::test]
async fn it_tells_the_ways_of_not_connecting_apart_and_still_tries_the_key() {
    let (stack, nowhere) = (stack().await, ReservedPort::find());
    let url = stack.db.url();
    for (url, check, hint) in [
        (stack.db.url_via(nowhere.address()), "connection", "the host and the port"),
        (url.replace(Database::PASSWORD, "wrong"), "connection", "the password"),
        (format!("{url}_other"), "connection", "the database's name"),
        (format!("{url}?ssl-mode=VERIFY_IDENTITY"), "tls", "ssl-"),
        ("nonsense".to_owned(), "connection", "percent-encode"),
    ] {
        let report = doctor(&stack.relay().set("database.url", url)).await;

        assert!(report.code == 1 && report.finds("error", check, "").contains(hint), "{report:#?}");
        report.finds("ok", "destination fcm", "nothing was delivered");
    }
}

#[tokio::test]
async fn one_run_reports_every_problem_of_indexes_templates_and_credentials() {
    let stack = stack().await;
    let (member, tokenless) = (stack.db.add_member("token").await, stack.db.add_member(None).await);
    // The first waits behind more new rows than are sampled.
    stack.db.commit(Push::to(member).kind("STUCK_KIND")).await;
    stack.db.bulk_insert(600, |_| Push::to(member).status(Status::Sent)).await;
    stack.db.commit_all(&[Push::to(tokenless).kind("NEW_KIND"), Push::to(member).values(None)]).await;
    stack.db.execute("ALTER TABLE notification_push_outbox DROP INDEX idx_push_outbox_purge").await;
    stack.fcm.token_endpoint_replies(Reply::invalid_grant("The key was deleted."));

    for relay in [stack.relay(), stack.relay().unset("fcm.credentials_file")] {
        let report = doctor(&relay).await;
        assert!(report.finds("error", "templates", "such as row 1").contains("STUCK_KIND"));
        assert!(report.finds("error", "templates", "such as row 602").contains("NEW_KIND"));
        report.finds("warning", "templates", "BAD_MESSAGE for 1 of 501 rows");
        report.finds("warning", "purge index", "");
    }
    let text = run(&stack.relay(), "doctor").await;
    assert_eq!(text.code, Some(1));
    for expected in ["The key was deleted.", "fix:", "ADD INDEX", "errors: 3, warnings: 2"] {
        assert!(text.stdout.contains(expected), "{}", text.stdout);
    }
    doctor(&stack.relay()).await.paste_fixes(&stack.db).await;
    doctor(&stack.relay()).await.finds("ok", "purge index", "");

    let report = doctor(&stack.relay().set("outbox.columns.last_error", "error")).await;
    assert!(report.finds("error", "table", "no column `error` (outbox.columns.last_error)").contains("adopt"));
    report.finds("ok", "binlog", "");
    let report = doctor(&stack.relay().set("message.load", "SELECT nothing AS id FROM DUAL WHERE 1 IN (:ids)")).await;
    report.finds("error", "load query", "nothing");
}

#[tokio::test]
async fn a_wrong_zone_shows_in_rows_that_were_written_with_no_relay_running() {
    let server = Mysql::dedicated().flag("--default-time-zone=-05:00").start().await;
    let stack = stack_on(&server).await;
    let push = Push::to(stack.db.add_member("token").await);
    let with_zone = async |zone| doctor(&stack.relay().set("database.time_zone", zone)).await;
    with_zone("UTC").await.finds("skipped", "time zone", "no row");

    stack.db.commit(push.clone()).await;
    with_zone("Asia/Seoul").await.finds("ok", "time zone", "agrees");
    for (zone, offset) in [("UTC", "+09:00"), ("Asia/Kathmandu", "+03:15"), ("Australia/Brisbane", "-01:00")] {
        assert!(with_zone(zone).await.finds("error", "time zone", offset).ends_with("UTC+09:00"));
    }

    // A relay that takes the row for an hour old expires it, and stamps it in its own zone.
    let expire =
        "UPDATE notification_push_outbox SET delivery_status = 'EXPIRED', updated_at = created_at + INTERVAL 1 HOUR";
    stack.db.execute(expire).await;
    with_zone("Australia/Brisbane").await.finds("warning", "time zone", "-01:00");

    // Rows that are merely old are no sign.
    stack.db.execute("DELETE FROM notification_push_outbox").await;
    stack.db.commit(push.clone().aged(Duration::from_secs(9 * 3600 + 420)).status(Status::Sent)).await;
    with_zone("Asia/Seoul").await.assert_clean();
    stack.db.commit(push.clone().created_at(seoul_now() + TimeDelta::minutes(7))).await;
    with_zone("Asia/Seoul").await.finds("error", "time zone", "in the future");

    // Among a backlog of old rows, a relay's poller cannot tell that one is new.
    stack.db.execute("DELETE FROM notification_push_outbox").await;
    let _relay = stack.relay().start().await;
    let id = stack.db.commit(push.created_at(seoul_now() - TimeDelta::hours(9))).await;
    stack.db.wait_for_row(id, "held", |row| row.error().starts_with("ZONE_MISMATCH")).await;
    assert!(with_zone("Asia/Seoul").await.finds("error", "time zone", "-09:00").contains("frees them"));
}

#[tokio::test]
async fn it_reports_the_servers_settings_and_clock() {
    let server = Mysql::dedicated().flag("--binlog-format=STATEMENT").flag("--binlog-do-db=other").start().await;
    let stack = stack_on(&server).await;
    let report = doctor(&stack.relay()).await;
    report.finds("error", "binlog format", "STATEMENT");
    report.finds("warning", "binlog", "leaves this database out");
    report.paste_fixes(&stack.db).await;
    let relay = stack.relay().set("binlog.enabled", false);
    doctor(&relay).await.assert_clean();

    server.execute("SET GLOBAL init_connect = 'SET timestamp = UNIX_TIMESTAMP() + 630', GLOBAL read_only = ON").await;
    let report = doctor(&relay).await;
    report.finds("warning", "clock", "is 10m");
    assert!(report.finds("error", "connection", "read-only").contains("primary"));

    let stack = stack_on(&Mysql::dedicated().without_binlog().start().await).await;
    let report = doctor(&stack.relay()).await;
    assert!(report.code == 4 && report.finds("warning", "binlog", "is off").contains("--log-bin"), "{report:#?}");
}

#[tokio::test]
async fn it_passes_tables_of_any_shape() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "").await;
        fixture.add(1, "sent", Duration::ZERO).await;
        fixture.add(2, "pending", Duration::ZERO).await;

        let report = doctor(&fixture.relay).await;

        report.assert_clean();
        report.finds("ok", "templates", "2 rows");
        report.finds("ok", "time zone", "");
    }
}

#[tokio::test]
async fn with_acks_it_needs_their_table_and_grants() {
    let (outbox, _fcm, relay) = transfers().await;
    let relay = relay.set("acks.secrets", format!("[{:?}]", "0123456789".repeat(4)));

    assert!(doctor(&relay).await.finds("error", "receipts", "outbox_receipts").contains("migrate"));

    run(&relay, "migrate").await.expect_success();
    doctor(&relay).await.assert_clean();

    outbox.db.revoke("INSERT ON *").await;
    let report = doctor(&relay).await;
    assert!(report.finds("error", "receipts", "INSERT").starts_with("GRANT"));
    report.paste_fixes(&outbox.db).await;
    doctor(&relay).await.assert_clean();
}

#[tokio::test]
async fn it_counts_the_rows_that_a_start_will_expire_or_delete() {
    const MINUTE: Duration = Duration::from_secs(60);
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let rows = |count, status, age| Push::to_all(&vec![member; count]).status(status).aged(age);
    let (month, day) = (MINUTE * 60 * 24 * 31, MINUTE * 60 * 24);
    let ended = [rows(4, Status::Sent, month), rows(2, Status::Failed, month), rows(9, Status::Failed, day * 8)];
    stack.db.commit_all(&ended).await;
    // A relay that runs is about to expire the second.
    let pending = [rows(1, Status::Pending, MINUTE), rows(1, Status::Pending, MINUTE * 10 + MINUTE / 60)];
    stack.db.commit_all(&pending).await;
    stack.db.commit(Push::to(member)).await;

    let healthy = doctor(&stack.relay()).await;
    healthy.assert_clean();
    healthy.finds("ok", "retention", "a start will delete 6 rows");
    healthy.finds("ok", "ttl", "expire 1 row now");

    stack.db.commit_all(&[rows(300, Status::Pending, day), Push::to(member)]).await;
    doctor(&stack.relay()).await.finds("warning", "ttl", "expire 301 rows");
    doctor(&stack.relay().set("retry.ttl", "2d")).await.finds("ok", "ttl", "expire 0 rows");
}

#[tokio::test]
async fn it_counts_expiring_rows_by_their_own_times_and_their_kinds() {
    let outbox = Outbox::new().await;
    let (ago, ahead) = ("NOW() - INTERVAL 1 DAY", "NOW() + INTERVAL 1 DAY");
    for row in ["kind = 'CODE'", "kind = 'NEWS'", &format!("kind = 'CODE', expires_at = {ahead}")] {
        outbox.insert(&format!("payload = '{{}}', created_at = {ago}, {row}")).await;
    }
    outbox.insert(&format!("payload = '{{}}', kind = 'CODE', created_at = {ago}, deliver_at = {ahead}")).await;
    doctor(&outbox.relay()).await.assert_clean();

    doctor(&outbox.relay().set("retry.kinds.CODE.ttl", "5m")).await.finds("warning", "ttl", "expire 1 row ");
    doctor(&outbox.relay().set("retry.ttl", "5m")).await.finds("warning", "ttl", "expire 2 rows");
    outbox.insert(&format!("payload = '{{}}', expires_at = {ago}")).await;
    doctor(&outbox.relay()).await.finds("warning", "ttl", "expire 1 row ");
}

#[tokio::test]
async fn a_backdated_row_gets_no_advice_to_use_a_zone_that_does_not_exist() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await);
    stack.db.commit(push.created_at(seoul_now() - TimeDelta::hours(26))).await;

    doctor(&stack.relay()).await.finds("skipped", "time zone", "only a newer row can confirm");
}
