//! `[history]`, and the receiver's reasons.

use std::time::Duration;

use serde_json::{Value, json};
use testkit::{Gate, Push, RelayCommand, Reply, Status};

use crate::{
    commands::{doctor::doctor, run},
    outbox::{Outbox, refusal},
    support::{quick_retries, stack},
};

async fn with_history(command: RelayCommand) -> RelayCommand {
    let command = command.set("history.table", "outbox_history");
    command.output(&["migrate"]).await.expect_success();
    command
}

async fn attempts(command: &RelayCommand, id: u64) -> Vec<Value> {
    run(command, &format!("show {id} --json")).await.expect_success().json()["failed_attempts"]
        .as_array()
        .unwrap()
        .clone()
}

async fn entries(outbox: &Outbox) -> Vec<u64> {
    outbox.db.query("SELECT CAST(outbox_id AS UNSIGNED) FROM outbox_history ORDER BY 1").await
}

#[tokio::test]
async fn list_and_show_say_why_a_member_got_no_push_and_what_was_tried() {
    let stack = stack().await;
    let members = stack.db.add_members(3).await;
    stack.db.grant("CREATE, ALTER, INDEX, SELECT, INSERT, DELETE ON *").await;
    let command = with_history(quick_retries(&stack)).await;
    stack.fcm.reply_to("token-2", [Reply::third_party_auth_error(), Reply::unregistered()]);
    let relay = command.start().await;
    let ids = stack.db.commit_all(&[Push::to_all(&members)]).await;
    let created = stack.db.wait_for_status(ids[1], Status::Failed).await.created_at;

    let [since, until] = [created, created + Duration::from_secs(60)].map(|time| time.format("%F %R").to_string());
    let member = format!("member_id={}", members[1]);
    let listed =
        command.output(&["list", "--json", "--match", &member, "--since", &since, "--until", &until]).await.json();
    let shown = run(&command, &format!("show {}", ids[1])).await.expect_success().stdout;

    assert_eq!(listed.as_array().unwrap().iter().map(|row| &row["id"]).collect::<Vec<_>>(), [&ids[1].to_string()]);
    assert!(shown.contains("USER_RENTAL_APPROVED") && shown.contains(&member) && !shown.contains("token-"), "{shown}");
    let attempts = attempts(&command, ids[1]).await;
    assert_eq!(attempts.iter().map(|it| &it["cause"]).collect::<Vec<_>>(), ["THIRD_PARTY_AUTH_ERROR", "UNREGISTERED"]);
    for attempt in attempts {
        assert_eq!(attempt["relay"], relay.status().await["relay"]);
        assert!(
            attempt["at"].as_str().unwrap().ends_with("+09:00") && shown.contains(attempt["cause"].as_str().unwrap())
        );
    }
    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.value::<u64>("SELECT COUNT(*) FROM outbox_history").await, 2, "a success writes nothing");
}

#[tokio::test]
async fn a_receivers_reason_is_kept_without_secrets_and_never_logged() {
    for hold in ["1s", "0"] {
        let (outbox, open) = (Outbox::new().await, Gate::closed());
        open.open();
        let command = outbox.relay().set("dispatch.hold", hold).set("log.level", "debug");
        let command = command.set("webhooks.default.url", format!("{}/hidden-path", outbox.hook.url()));
        let command = with_history(command.set("webhooks.default.bearer_token", "hidden-token")).await;
        let reason = format!("amount\r\n\u{1b}isn't 한글 at /hidden-path for hidden-token {}", "x".repeat(5000));
        outbox.hook.always(Reply::status(422).body(reason).body_held_by(&open));
        let relay = command.start().await;

        let id = outbox.insert("payload = 'a'").await;

        let kept = "HTTP 422 Unprocessable Entity; it said: amount isn't 한글 at /******** for ******** xxx";
        let last_error = outbox.wait_for_status(id, "FAILED").await.last_error;
        assert!(last_error.starts_with(&format!("REJECTED: {kept}")) && last_error.len() < 400, "{last_error}");
        assert!(attempts(&command, id).await[0]["detail"].as_str().unwrap().starts_with(kept));
        relay.wait_for_log("HTTP 422").await;
        let page = relay.get("/").await.1;
        relay.terminate().await;
        let replayed = run(&command, &format!("replay {id}")).await.expect_success();
        assert!(![relay.logs(), page, replayed.stderr].concat().contains("amount"));
    }
}

#[tokio::test]
async fn a_purge_takes_the_history_of_rows_that_are_gone_whoever_deleted_them() {
    let outbox = Outbox::new().await;
    let command = with_history(outbox.relay()).await.set("retention.batch_size", 2);
    outbox.hook.always(Reply::status(422));
    outbox.insert_many(12, "payload", "n").await;
    let relay = command.start().await;
    outbox.wait_for_count("status = 'FAILED'", 12).await;
    relay.terminate().await;
    assert_eq!(entries(&outbox).await, Vec::from_iter(1..=12));
    let age = "UPDATE outbox SET created_at = NOW() - INTERVAL 40 DAY, updated_at = created_at WHERE id > 4";
    outbox.db.execute(&format!("{age}; DELETE FROM outbox WHERE id = 2")).await;

    run(&command, "purge").await.expect_success();

    assert_eq!(entries(&outbox).await, [1, 3, 4]);
}

#[tokio::test]
async fn a_history_table_that_is_missing_stops_a_start_but_no_result() {
    let outbox = Outbox::new().await;
    let command = with_history(outbox.relay()).await;
    let relay = command.start().await;
    outbox.db.execute("DROP TABLE outbox_history").await;
    outbox.hook.always(Reply::status(422));

    outbox.insert_many(50, "payload", "n").await;

    outbox.wait_for_count("status = 'FAILED'", 50).await;
    relay.wait_for_log("failed attempts are not being recorded").await;
    assert_eq!(outbox.bodies().len(), 50);
    assert!(refusal(&command).await.contains("outbox-relay migrate"));
    doctor(&command).await.finds("error", "history", "outbox_history");
    let shown = run(&command, "show 1 --json").await.expect_success();
    assert!(shown.stderr.contains("left out") && shown.json()["failed_attempts"] == json!(null), "{shown:?}");
}

#[tokio::test]
async fn a_row_that_waits_for_the_set_up_gets_one_entry_however_often_it_is_handed_back() {
    let outbox = Outbox::new().await;
    let relay = with_history(outbox.relay()).await.start().await;

    let id = outbox.insert("payload = 'a', destination = 'nowhere'").await;

    relay.wait_for_metric("failures_total", &[("cause", "NO_DESTINATION")], 3.0).await;
    assert_eq!(entries(&outbox).await, [id]);
}
