//! The filters that find a row for support, and the replay of rows that are named or sent.

use std::time::Duration;

use chrono::Utc;
use serde_json::json;
use testkit::{FakeFcm, Push, Status};

use super::{
    assert_refused, run,
    tables::{Fixture, LAYOUTS},
};
use crate::{
    outbox::{Outbox, money_for, transfers, with_webhook},
    support::stack,
};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn rows_are_found_by_a_loaded_column_a_date_and_their_end_on_any_table() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "").await;
        for (number, status) in (1..).zip(["expired", "expired", "sent", "pending", "failed"]) {
            fixture.add(number, status, HOUR * (60 - 10 * number as u32)).await;
        }
        for number in [1, 4] {
            fixture.set(number, "updated_at = NOW()").await;
        }
        let date = (Utc::now() - HOUR * 35).format("%FT%R");
        for (filters, expected) in [
            (&["--match", "payload=payload 3"][..], &[3][..]),
            (&["--match", "payload=PAYLOAD 3"], &[]),
            (&["--match", "payload=' OR '1"], &[]),
            (&["--match", "payload=payload 3", "--status", "failed"], &[]),
            (&["--ended-since", "2h"], &[1]),
            (&["--since", &date.to_string()], &[3, 4, 5]),
            (&["--until", &date.to_string(), "--since", "45h"], &[2]),
            (&["--destination", "STDOUT"], &[1, 2, 3, 4, 5]),
        ] {
            assert_eq!(fixture.listed(filters).await, expected, "{filters:?} on {}", layout.name);
        }
        assert_refused(&run(&fixture.relay, "list --match member=1").await, 1, "name one of id, payload");
    }
}

#[tokio::test]
async fn a_destination_has_the_rows_that_name_it_and_the_default_also_those_that_name_none() {
    let outbox = Outbox::new().await;
    let command = with_webhook(outbox.relay(), "partner", &outbox.hook.url());
    outbox.insert_many(5, "payload, destination", "n, ELT(n + 1, '', 'default', 'Partner ', 'partner', 'gone')").await;

    for (name, count) in [("default", 2), ("partner", 2), ("gone", 1)] {
        let cancelled = run(&command, &format!("cancel --destination {name} --yes --json")).await.expect_success();
        assert_eq!(cancelled.json()["changed"], count, "{name}");
        assert_eq!(cancelled.stderr.contains("there are: default, partner"), name == "gone");
    }
    assert_refused(&run(&stack().await.relay(), "list --destination partner").await, 1, "every row goes to fcm");
}

#[tokio::test]
async fn a_search_stops_at_its_limit_and_says_so_and_goes_through_many_pages_below_it() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "").await;
        // Several rows share each time, so that a page ends among them.
        for number in 1..=450 {
            fixture.add(number, "sent", HOUR * (46 - number as u32 / 10)).await;
        }
        let search = async |command: &[&str], number: u64, limit: &str| {
            let payload = format!("payload=payload {number}");
            let filters = ["--status", "sent", "--match", &payload, "--max-rows-read", limit, "--json"];
            fixture.relay.output(&[command, &filters].concat()).await
        };

        assert_eq!(search(&["list"], 60, "420").await.json()[0]["id"], fixture.id(60), "{}", layout.name);
        assert_eq!(search(&["replay", "--dry-run"], 400, "420").await.json()["matched"], 1, "{}", layout.name);
        let (listed, replayed) = (search(&["list"], 1, "300").await, search(&["replay", "--yes"], 450, "300").await);
        for output in [&listed, &replayed] {
            assert_refused(output, 4, "sent rows stopped after reading 300");
        }
        assert_eq!((listed.json(), &replayed.json()["cut_short"]), (json!([]), &json!(true)));
        assert_eq!(search(&["list"], 1, "451").await.expect_success().json()[0]["id"], fixture.id(1));
    }
}

#[tokio::test]
async fn several_ids_are_replayed_all_or_none_and_a_sent_row_only_when_its_status_is_named() {
    let outbox = Outbox::new().await;
    let (command, _relay) = (outbox.relay(), outbox.relay().start().await);
    let sent = outbox.insert("payload = 'sent'").await;
    outbox.wait_for_status(sent, "SENT").await;
    outbox.insert_many(2, "payload, status", "n, 'FAILED'").await;

    assert_refused(&run(&command, "replay 2 3 1").await, 4, "add sent to --status");
    assert_refused(&run(&command, "replay 2 3 99").await, 3, "no row 99");
    assert_eq!(run(&command, "replay --since 1h --dry-run --json").await.json()["matched"], 2);
    assert_eq!(outbox.count("status = 'FAILED'").await, 2);

    assert_eq!(run(&command, "replay 2 3 3").await.expect_success().stdout, "replayed 2 rows\n");
    outbox.wait_for_count("status = 'SENT'", 3).await;
    run(&command, "replay 1 --status sent").await.expect_success();
    let requests = outbox.hook.wait_for_requests(4).await;
    assert_eq!(requests[3].headers["webhook-id"], requests[0].headers["webhook-id"]);
}

#[tokio::test]
async fn a_replay_moves_created_at_only_for_a_kind_that_has_a_ttl() {
    let stack = stack().await;
    let old = Push::to(stack.db.add_member("token").await).aged(HOUR * 2).status(Status::Failed);
    let ids = stack.db.commit_all(&[old.clone(), old.kind("LASTING")]).await;
    let before = stack.db.rows().await;

    run(&stack.relay().set("retry.kinds.LASTING.ttl", 0), "replay --status failed --yes").await.expect_success();

    assert!(stack.db.row(ids[0]).await.created_at > before[0].created_at + HOUR);
    assert_eq!(stack.db.row(ids[1]).await.created_at, before[1].created_at);
    assert_eq!(stack.db.count(Status::Pending).await, 2);
}

#[tokio::test]
async fn show_names_a_recipient_without_a_device_but_never_one_that_is_a_token() {
    let (outbox, _fcm, command) = transfers().await;
    let id = outbox.insert(&money_for(9)).await;
    let shown = run(&command, &format!("show {id} --json")).await.expect_success().json();
    assert_eq!((&shown["kind"], &shown["recipient"]), (&json!("MONEY_RECEIVED"), &json!({ "recipient": "9" })));

    let (id, fcm) = (outbox.insert("payload = '{}', recipient = 'a-device-token'").await, FakeFcm::start());
    let shown = run(&outbox.relay().fcm(&fcm), &format!("show {id}")).await.expect_success().stdout;
    assert!(shown.contains("recipient") && !shown.contains("a-device-token"), "{shown}");
}
