//! With nothing configured, no row is dropped, sent early, misdirected or taken for another.

use testkit::{FakeFcm, FakeWebhook, RelayCommand, Reply};

use crate::outbox::{Outbox, refusal, with_webhook};

/// No `[retry]`, and no preset.
fn bare(outbox: &Outbox) -> RelayCommand {
    outbox.relay().config(outbox.write_file("bare.toml", "database.time_zone = 'UTC'"))
}

fn webhook_ids(outbox: &Outbox) -> Vec<String> {
    outbox.hook.requests().iter().map(|request| request.header("webhook-id").unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_first_start_sends_a_backlog_of_any_age() {
    for command in [bare, Outbox::relay] {
        let outbox = Outbox::new().await;
        let written = "NOW() - INTERVAL (n + 1) DAY";
        outbox.insert_many(300, "payload, created_at, next_retry_at", &format!("n, {written}, {written}")).await;

        let _relay = command(&outbox).start().await;

        outbox.wait_for_count("status = 'PENDING'", 0).await;
        assert_eq!(outbox.hook.requests().len(), 300);
    }
}

#[tokio::test]
async fn a_row_that_has_failed_for_weeks_is_still_retried() {
    let outbox = Outbox::new().await;
    outbox.hook.always(Reply::status(500));
    let old = "created_at = NOW() - INTERVAL 20 DAY, next_retry_at = NOW()";
    let id = outbox.insert(&format!("payload = 'a', retry_count = 5000, last_error = 'TIMEOUT', {old}")).await;

    let _relay = bare(&outbox).start().await;

    let state = outbox.wait_for_error(id, "INTERNAL (slow lane)").await;
    assert_eq!((state.status.as_str(), state.retry_count), ("PENDING", 5001));
}

#[tokio::test]
async fn a_push_with_no_ttl_is_kept_for_as_long_as_fcm_can() {
    let (outbox, fcm) = (Outbox::new().await, FakeFcm::start());
    let _relay = bare(&outbox).fcm(&fcm).start().await;

    let id = outbox.insert("destination = 'fcm', recipient = 'token', payload = '{}'").await;

    assert_eq!(fcm.wait_for_request(id).await.message()["android"]["ttl"], "2419200s");
}

#[tokio::test]
async fn a_scheduled_row_waits_whatever_its_last_error_holds() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().start().await;
    let later = "payload = 'later', deliver_at = NOW() + INTERVAL 1 HOUR, next_retry_at = NOW()";

    for rest in ["last_error = ''", "last_error = '  '", "last_error = 'a note'", "retry_count = 1, last_error = ''"] {
        outbox.insert(&format!("{later}, {rest}")).await;
    }
    let now = outbox.insert("payload = 'now', last_error = ''").await;

    outbox.wait_for_count("status = 'PENDING' AND next_retry_at = deliver_at", 4).await;
    outbox.wait_for_status(now, "SENT").await;
    // Its head start is no wait: an empty error is none.
    assert_eq!(outbox.count("status = 'SENT' AND updated_at < next_retry_at").await, 1);
    assert_eq!(outbox.bodies(), ["now"]);
}

#[tokio::test]
async fn removing_the_default_destination_hands_its_rows_to_no_other() {
    let (outbox, partner) = (Outbox::new().await, FakeWebhook::start());
    let both = with_webhook(bare(&outbox), "partner", &partner.url());

    let unsaid = refusal(&both.clone().unset("dispatch.destination")).await;
    let removed = refusal(&both.unset("webhooks.default.url").unset("webhooks.default.secrets")).await;

    assert!(unsaid.contains("set dispatch.destination") && unsaid.contains("default, partner"), "{unsaid}");
    assert!(removed.contains("set dispatch.destination") && removed.contains("one of partner"), "{removed}");
}

#[tokio::test]
async fn a_row_number_that_comes_again_makes_a_new_message_id() {
    let (outbox, fcm) = (Outbox::new().await, FakeFcm::start());
    let _relay = outbox.relay().fcm(&fcm).start().await;

    for _ in 0..2 {
        outbox.db.execute("TRUNCATE outbox").await;
        outbox.insert_many(2, "payload, destination, recipient", "'{}', IF(n, 'fcm', ''), 'token'").await;
        outbox.wait_for_count("status = 'SENT'", 2).await;
    }

    let micros: u64 = outbox.db.value("SELECT ROUND(UNIX_TIMESTAMP(created_at) * 1000000) FROM outbox").await;
    let pushes: Vec<_> = fcm.requests_for(2).iter().map(|push| push.data["outbox_id"].clone()).collect();
    for (row, ids) in [(1, webhook_ids(&outbox)), (2, pushes)] {
        assert!(ids[0].starts_with(&format!("{row}-")) && ids[0] != ids[1], "{ids:?}");
        assert_eq!(ids[1], format!("{row}-{micros}"));
    }
}

#[tokio::test]
async fn a_replay_keeps_the_message_id_and_unique_ids_can_be_turned_off() {
    let outbox = Outbox::new().await;
    outbox.hook.always(Reply::status(422));
    let id = outbox.insert("payload = '{}'").await;

    for command in [outbox.relay(), outbox.relay(), outbox.relay().set("message.unique_ids", false)] {
        let relay = command.start().await;
        outbox.wait_for_status(id, "FAILED").await;
        relay.terminate().await;
        command.output(&["replay", "1"]).await.expect_success();
    }

    let ids = webhook_ids(&outbox);
    assert_eq!((&ids[1], ids[2].as_str()), (&ids[0], "1"));
}

#[tokio::test]
async fn a_backdated_row_goes_at_once() {
    for binlog in [true, false] {
        let outbox = Outbox::new().await;
        let _relay = outbox.relay().set("binlog.enabled", binlog).start().await;

        outbox.insert_many(120, "payload, created_at", "n, NOW() - INTERVAL (n + 1) MINUTE").await;

        outbox.wait_for_count("status = 'SENT'", 120).await;
        assert_eq!(outbox.count("updated_at < next_retry_at").await, 120);
    }
}
