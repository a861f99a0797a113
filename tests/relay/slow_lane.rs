//! `config/transfer.toml`, the slow lane, and policies by kind.

use std::time::Duration;

use testkit::Reply;

use crate::outbox::{Outbox, money_for, transfers};

const SECONDS_UNTIL_DUE: &str = "TIMESTAMPDIFF(MICROSECOND, updated_at, next_retry_at) / 1e6";

#[tokio::test]
async fn the_transfer_config_sends_a_push_clears_a_dead_token_and_fails_a_user_without_one() {
    let (outbox, fcm, command) = transfers().await;
    fcm.always_reply_to("token-2", Reply::unregistered());
    let _relay = command.start().await;

    let [sent, dead, unknown] =
        [outbox.insert(&money_for(1)).await, outbox.insert(&money_for(2)).await, outbox.insert(&money_for(9)).await];

    outbox.wait_for_status(sent, "SENT").await;
    let push = fcm.wait_for_request(sent).await;
    assert_eq!((&*push.token, &*push.data["body"]), ("token-1", "account 7 sent you 15,000 KRW."));
    assert!(!push.data.contains_key("receipt"));
    assert!(outbox.wait_for_status(dead, "FAILED").await.last_error.starts_with("UNREGISTERED"));
    let cleared: Vec<String> = outbox.db.query("SELECT user_id FROM push_tokens WHERE token IS NULL").await;
    assert_eq!(cleared, ["2"]);
    assert!(outbox.wait_for_status(unknown, "FAILED").await.last_error.starts_with("NO_TOKEN"));
}

#[tokio::test]
async fn the_transfer_config_waits_1_3_and_9_seconds_and_then_5_minutes_until_a_day_has_passed() {
    let (outbox, fcm, command) = transfers().await;
    // This one is always the row's own, even if every row gets it.
    fcm.always(Reply::third_party_auth_error());
    // A trigger keeps each wait, because the first ones are over before a test could be sure to see them.
    let record = format!(
        "CREATE TABLE waits (id BIGINT, retries INT, seconds DOUBLE, slow BOOLEAN); \
         CREATE TRIGGER keep AFTER UPDATE ON outbox FOR EACH ROW INSERT INTO waits \
         SELECT id, retry_count, {SECONDS_UNTIL_DUE}, last_error LIKE '%(slow lane)%' FROM outbox \
         WHERE id = NEW.id AND status = 'PENDING' AND last_error IS NOT NULL"
    );
    outbox.db.execute(&record).await;
    let tried = |retries: u32, minutes_old: u32| {
        format!(
            "{}, retry_count = {retries}, last_error = 'UNAVAILABLE: before', next_retry_at = NOW(), \
             created_at = NOW() - INTERVAL {minutes_old} MINUTE",
            money_for(1)
        )
    };
    let steps = [(0, 1.0), (1, 3.0), (2, 9.0), (3, 300.0), (250, 300.0)];
    for (retries, _) in steps {
        outbox.insert(&tried(retries, 23 * 60)).await;
    }
    let last_try = outbox.insert(&tried(280, 24 * 60 - 4)).await;

    let _relay = command.start().await;

    for (id, (retries, step)) in (1..).zip(steps) {
        let sql = format!("SELECT seconds, slow FROM waits WHERE id = {id} AND retries = {retries} + 1");
        let recorded = async || outbox.db.query::<(f64, bool)>(&sql).await.first().copied();
        let (seconds, slow) = testkit::eventually_some("the retry is planned", recorded).await;
        // The wait runs from the failure, and `updated_at` is stamped a moment later.
        assert!(seconds <= step * 1.2 && seconds > step * 0.8 - 1.5, "{seconds} s for a step of {step}");
        assert_eq!(slow, retries >= 3);
    }
    outbox.wait_for_status(last_try, "EXPIRED").await;
}

#[tokio::test]
async fn a_row_in_the_slow_lane_is_counted_and_logged_and_goes_with_the_token_of_that_moment() {
    let (outbox, fcm, command) = transfers().await;
    fcm.always_reply_to("token-1", Reply::unavailable());
    let relay = command.set("retry.backoff", r#"["10ms", "30ms", "90ms"]"#).start().await;

    let id = outbox.insert(&money_for(1)).await;

    let state = outbox.wait_for_error(id, "UNAVAILABLE (slow lane)").await;
    assert_eq!((state.status.as_str(), state.retry_count), ("PENDING", 4));
    relay.wait_for_metric("slow_lane_rows", &[], 1.0).await;
    for attempt in 1..=4 {
        let line = relay.wait_for_log(&format!("row={id} attempt={attempt} ")).await;
        assert!(line.contains("cause=UNAVAILABLE"), "{line}");
    }

    let five_minutes_later = "UPDATE push_tokens SET token = 'fresh'; UPDATE outbox SET next_retry_at = NOW()";
    outbox.db.execute(five_minutes_later).await;
    assert_eq!(outbox.wait_for_status(id, "SENT").await.retry_count, 4);
    assert_eq!(fcm.accepted()[0].token, "fresh");
    relay.wait_for_metric("slow_lane_rows", &[], 0.0).await;
}

#[tokio::test]
async fn each_kind_has_its_own_backoff_slow_lane_and_ttl() {
    let outbox = Outbox::new().await;
    outbox.hook.script(|request| if request.body == "good" { Reply::ok() } else { Reply::status(500) });
    let old = "payload = 'good', created_at = NOW() - INTERVAL 2 HOUR, next_retry_at = NOW()";
    let outlives_the_default = outbox.insert(&format!("kind = 'PATIENT', {old}")).await;
    let past_the_default = outbox.insert(&format!("kind = 'OTHER', {old}")).await;
    let past_its_own = outbox
        .insert("kind = 'BRIEF', payload = 'good', created_at = NOW() - INTERVAL 2 MINUTE, next_retry_at = NOW()")
        .await;

    let settings = [
        ("backoff", r#"["10ms", "10ms"]"#),
        ("slow_lane", "0"),
        ("ttl", "1h"),
        ("kinds.ONCE.backoff", "[]"),
        ("kinds.BRIEF.ttl", "1m"),
        ("kinds.PATIENT.ttl", "1d"),
        ("kinds.PATIENT.slow_lane", "2h"),
    ];
    let set = |command: testkit::RelayCommand, (key, value)| command.set(&format!("retry.{key}"), value);
    let _relay = settings.into_iter().fold(outbox.relay(), set).start().await;

    outbox.wait_for_status(outlives_the_default, "SENT").await;
    outbox.wait_for_status(past_the_default, "EXPIRED").await;
    outbox.wait_for_status(past_its_own, "EXPIRED").await;
    assert_eq!(outbox.bodies(), ["good"]);
    for (kind, ending, retries) in [("OTHER", "INTERNAL", 2), ("ONCE", "INTERNAL", 0), ("PATIENT", "(slow lane)", 3)] {
        // After a success, the next row to fail is the only one.
        outbox.wait_for_status(outbox.insert("payload = 'good'").await, "SENT").await;
        let id = outbox.insert(&format!("kind = '{kind}', payload = 'bad'")).await;
        if kind != "PATIENT" {
            outbox.wait_for_status(id, "FAILED").await;
        }
        assert_eq!(outbox.wait_for_error(id, ending).await.retry_count, retries);
    }
}

#[tokio::test]
async fn a_row_that_cannot_be_loaded_waits_although_its_kind_is_unknown() {
    let outbox = Outbox::new().await;
    let id = outbox
        .insert("kind = 'PATIENT', payload = 'a', created_at = NOW() - INTERVAL 2 HOUR, next_retry_at = NOW()")
        .await;
    let twice = "SELECT id, kind, n AS payload FROM outbox, (SELECT 1 AS n UNION SELECT 2) two WHERE id IN (:ids)";
    let command = outbox.relay().set("retry.ttl", "1h").set("retry.kinds.PATIENT.ttl", "1d");

    let _relay = command.set("message.load", twice).start().await;

    outbox.wait_for_error(id, "LOAD_FAILED").await;
    let wait: f64 =
        outbox.db.value(&format!("SELECT {SECONDS_UNTIL_DUE} FROM outbox WHERE last_error IS NOT NULL")).await;
    assert!(Duration::try_from_secs_f64(wait).is_ok(), "due {wait} s after its failure");
}

#[tokio::test]
async fn a_number_in_a_payload_is_shown_as_it_was_written() {
    let (outbox, fcm, command) = transfers().await;
    let _relay = command.start().await;

    for amount in ["15000", "0.5", "15000.50", "123456789012345678901234567890"] {
        let payload = format!(r#"{{"sender": "account 7", "amount": {amount}}}"#);
        let id = outbox.insert(&format!("kind = 'MONEY_RECEIVED', recipient = '1', payload = '{payload}'")).await;
        let request = format!("{:?}", fcm.wait_for_request(id).await);
        assert!(request.contains(&format!("sent you {amount}")), "{request}");
    }
}
