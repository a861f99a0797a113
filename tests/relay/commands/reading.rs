//! `status` and `list`, and what all commands share.

use std::{process::Stdio, time::Duration};

use serde_json::json;
use testkit::{Push, Status};

use super::{
    assert_refused, run,
    tables::{Fixture, LAYOUTS},
};
use crate::support::{relay, stack};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn status_counts_rows_and_causes_with_no_key_and_only_select_on_the_outbox() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await);
    let failed = push.clone().status(Status::Failed).last_error("UNREGISTERED: gone");
    let pushes = [
        push.clone().aged(MINUTE * 5),
        push.clone().retry_count(4).last_error("TIMEOUT (slow lane): no reply"),
        push.clone().last_error("ZONE_MISMATCH: Asia/Seoul puts this row elsewhere"),
        push.clone().status(Status::Sent),
        failed.clone(),
        failed.clone(),
        failed.aged(MINUTE * 60 * 25),
    ];
    stack.db.commit_all(&pushes).await;
    for privileges in ["UPDATE, DELETE ON notification_push_outbox", "SELECT ON notifications"] {
        stack.db.revoke(privileges).await;
    }
    let relay = stack.relay().unset("fcm.credentials_file");

    let status = relay.output(&["status", "--json"]).await.expect_success().json();

    let counts = ["pending", "slow_lane", "held", "scheduled", "sent", "failed", "expired"].map(|name| &status[name]);
    assert_eq!(counts, [3, 1, 1, 0, 1, 3, 0]);
    assert!((299..600).contains(&status["oldest_pending_age_seconds"].as_u64().unwrap()), "{status}");
    assert_eq!(status["causes"][0], json!({ "status": "failed", "cause": "UNREGISTERED", "rows": 2 }));
    assert!(relay.output(&["status"]).await.expect_success().stdout.contains("UNREGISTERED"));
}

#[tokio::test]
async fn status_stops_counting_a_large_table_and_says_so() {
    let fixture = Fixture::new(&LAYOUTS[0], "").await;
    let numbers = (0..47).map(|number| format!("SELECT {number}")).collect::<Vec<_>>().join(" UNION ");
    let rows = format!("SELECT '', 'SENT' FROM ({numbers}) a, ({numbers}) b, ({numbers}) c");
    fixture.db.execute(&format!("INSERT INTO outbox (payload, status) {rows}")).await;

    let status = fixture.relay.output(&["status", "--json"]).await.expect_success().json();

    assert_eq!((&status["sent"], &status["capped"]), (&json!(100_000), &json!(["sent"])));
    assert!(fixture.relay.output(&["status"]).await.stdout.contains("100000 or more"));
    assert_eq!(fixture.listed(&["--limit", "2"]).await, [47 * 47 * 47 - 1, 47 * 47 * 47]);
}

#[tokio::test]
async fn list_filters_by_status_cause_and_age_on_any_table() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "").await;
        for (number, status) in (1..).zip(["failed", "expired", "sent", "pending", "failed"]) {
            fixture.add(number, status, MINUTE * 10 * (6 - number as u32)).await;
        }
        for (filters, expected) in [
            ("", &[1, 2, 3, 4, 5][..]),
            ("--limit 2", &[4, 5]),
            ("--status failed", &[1, 5]),
            ("--status EXPIRED,sent", &[2, 3]),
            ("--cause rejected --older-than 15m", &[1]),
            ("--older-than 15m --newer-than 35m", &[3, 4]),
            ("--cause TIMEOUT", &[]),
        ] {
            let listed = fixture.listed(&filters.split_whitespace().collect::<Vec<_>>()).await;
            assert_eq!(listed, expected, "{filters} on {}", layout.name);
        }
    }
}

#[tokio::test]
async fn text_from_the_database_cannot_steer_the_terminal() {
    let stack = stack().await;
    let hostile = "TIMEOUT: \u{1b}[2J\u{9b}2J\u{202e}\r\nforged 우산";
    stack.db.commit(Push::to(stack.db.add_member("token").await).last_error(hostile)).await;

    let text = stack.relay().output(&["list"]).await.expect_success();
    let json = stack.relay().output(&["list", "--json"]).await.expect_success();

    assert_eq!(text.stdout.lines().count(), 2, "{text:?}");
    assert!(text.stdout.contains("forged 우산"));
    assert_eq!(json.json()[0]["last_error"], hostile);
    assert!(!(text.stdout + &json.stdout).contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']));
}

#[tokio::test]
async fn a_reader_that_has_gone_is_no_error() {
    let stack = stack().await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);

    let output = stack.relay().command(&["status"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();

    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn a_filter_that_makes_no_sense_is_refused_with_the_fix() {
    let stack = stack().await;
    for (filters, code, hint) in [
        ("--status faild", 2, "pending, sent, failed, expired"),
        ("--cause NO_TEMPLAT", 2, "NO_TEMPLATE"),
        ("--older-than 5", 2, "\"5m\""),
        ("--older-than 2h --newer-than 1h", 1, "swap"),
    ] {
        assert_refused(&run(&stack.relay(), &format!("list {filters}")).await, code, hint);
    }
}

#[tokio::test]
async fn every_subcommand_has_an_example_in_its_help() {
    let help = relay().output(&["--help"]).await.expect_success().stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert!(commands.contains(&"purge"), "{help}");
    for command in commands {
        let help = relay().output(&[command, "--help"]).await.expect_success().stdout;
        assert!(help.contains(&format!("  outbox-relay {command} ")), "{help}");
    }
}
