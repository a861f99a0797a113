//! Webhook receivers that refuse some payloads, flap, or are small. The policy's own tests cover other rates.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashSet},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use testkit::{Gate, HttpRequest, RelayCommand, Reply, eventually};

use crate::outbox::{Outbox, body, refusal};

const STATUSES: [u16; 7] = [400, 401, 403, 404, 429, 500, 503];

fn refuse_bad_payloads(outbox: &Outbox, reply: Reply) {
    outbox.hook.script(move |request| if request.body.starts_with(b"bad") { reply.clone() } else { Reply::ok() });
}

fn with_three_retries(outbox: &Outbox, step: &str) -> RelayCommand {
    outbox.relay().set("retry.backoff", format!("{:?}", [step; 3])).set("retry.slow_lane", 0)
}

/// Waits until the row is SENT, and checks that few other requests came between its commit and its own.
async fn assert_goes_next(outbox: &Outbox) {
    let before = outbox.hook.requests().len();
    let id = outbox.insert("payload = 'good'").await;
    assert_eq!(outbox.wait_for_status(id, "SENT").await.retry_count, 0);
    let bodies = outbox.bodies();
    let ahead = bodies[before..].iter().position(|body| body == "good").unwrap();
    assert!(ahead <= 100, "it came after {ahead} others");
}

#[tokio::test]
async fn a_status_for_one_payload_in_ten_is_that_rows_own_and_so_is_its_retry_after() {
    let run = async |status| {
        let outbox = Outbox::new().await;
        refuse_bad_payloads(&outbox, Reply::status(status).retry_after(600));
        let relay = outbox.relay().start().await;

        for _ in 0..10 {
            outbox.insert_many(10, "payload", "IF(n = 0, 'bad', 'good')").await;
        }

        outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 90).await;
        outbox.wait_for_count("status = 'PENDING' AND next_retry_at > NOW() + INTERVAL 8 MINUTE", 10).await;
        assert_eq!(outbox.hook.requests().len(), 100, "{status}");
        assert!(!relay.logs().contains("delivery is paused"), "{status}");
        // These two may have come from too many requests at once.
        assert!(outbox.count("retry_count = 1").await >= 8 || [429, 503].contains(&status), "{status}");
    };
    join_all(STATUSES.map(run)).await;
}

#[tokio::test]
async fn a_new_row_goes_ahead_of_any_number_that_are_refused_or_hang() {
    let cases = [
        (1, Reply::status(404), true),
        (40, Reply::status(400), true),
        (40, Reply::status(429).retry_after(600), true),
        (4000, Reply::status(401), true),
        (4000, Reply::status(503), false),
        (300, Reply::hang(), true),
        (300, Reply::hang(), false),
    ];
    let run = async |(count, reply, binlog): (usize, Reply, bool)| {
        let outbox = Outbox::new().await;
        let hangs = reply.status_code().is_none();
        refuse_bad_payloads(&outbox, reply);
        let command = outbox.relay().set("dispatch.timeout", "10m").set("dispatch.lease", "20m");
        let relay = command.set("binlog.enabled", binlog).start().await;
        outbox.insert_many(count, "payload", "'bad'").await;
        outbox.hook.wait_for_requests(count.min(30)).await;
        if count > 1 && !hangs {
            relay.wait_for_metric("destination_paused", &[], 1.0).await;
        }

        let id = outbox.insert("payload = 'good'").await;

        outbox.wait_for_status(id, "SENT").await;
        // With its head start over, or after all the others, it would have gone in any case.
        assert_eq!(outbox.count("status = 'SENT' AND updated_at < next_retry_at - INTERVAL 45 SECOND").await, 1);
        assert!(count < 300 || outbox.count("retry_count = 0 AND last_error IS NULL").await > 50, "{count}");
    };
    join_all(cases.map(run)).await;
}

#[tokio::test]
async fn refused_rows_spend_their_retries_once_new_rows_pass() {
    let outbox = Outbox::new().await;
    refuse_bad_payloads(&outbox, Reply::status(400));
    let relay = with_three_retries(&outbox, "100ms").start().await;
    outbox.insert_many(40, "payload", "'bad'").await;
    relay.wait_for_metric("destination_paused", &[], 1.0).await;
    assert_eq!(outbox.count("retry_count > 0 AND last_error IS NOT NULL").await, 0);

    eventually("every bad row is FAILED", async || {
        assert_goes_next(&outbox).await;
        outbox.count("status = 'FAILED' AND retry_count = 3").await == 40
    })
    .await;

    assert_eq!(relay.metric("destination_paused", &[]).await, 0.0);
}

#[tokio::test]
async fn an_outage_that_lets_a_request_through_now_and_then_ends_no_row() {
    const STRAYS: usize = 5;
    let run = async |status| {
        let outbox = Outbox::new().await;
        let (mut last_pass, mut strays) = (None, 0);
        outbox.hook.script(move |request| {
            let last = last_pass.get_or_insert(request.arrived);
            if strays < STRAYS && request.arrived - *last < Duration::from_secs(2) {
                return Reply::status(status);
            }
            (*last, strays) = (request.arrived, strays + 1);
            Reply::ok()
        });
        let _relay = with_three_retries(&outbox, "1s").start().await;

        outbox.insert_many(100, "payload", "n").await;

        outbox.wait_for_count("status = 'PENDING'", 0).await;
        assert_eq!(outbox.count("status = 'SENT' AND retry_count = 0").await, 100, "{status}");
        assert!(outbox.hook.requests().len() < 300 + STRAYS * 64, "{}", outbox.hook.requests().len());
    };
    join_all([404, 500, 503].map(run)).await;
}

#[tokio::test]
async fn such_an_outage_ends_none_of_an_ordering_keys_later_rows() {
    let outbox = Outbox::new().await;
    let mut requests = 0;
    outbox.hook.script(move |_| {
        requests += 1;
        Reply::status(if [2, 5, 8].contains(&requests) || requests > 8 { 200 } else { 503 })
    });
    let _relay = outbox.relay().set("retry.backoff", r#"["100ms"]"#).set("retry.slow_lane", 0).start().await;

    outbox.insert_many(10, "payload, ordering_key", "n, 'key'").await;

    outbox.wait_for_count("status = 'PENDING'", 0).await;
    assert_eq!(outbox.count("status = 'SENT'").await, 10);
}

#[tokio::test]
async fn good_rows_are_found_in_the_middle_of_a_backlog_of_bad_ones() {
    let run = async |is_before_the_start: bool| {
        let outbox = Outbox::new().await;
        let bad = Reply::status(400).after(Duration::from_millis(200));
        outbox.hook.script(move |request| if request.body == "bad" { bad.clone() } else { Reply::ok() });
        let values = "IF(n BETWEEN 700 AND 899, 'good', 'bad'), NOW()";
        let insert = async || outbox.insert_many(1600, "payload, next_retry_at", values).await;
        if is_before_the_start {
            insert().await;
        }
        let _relay = outbox.relay().start().await;
        if !is_before_the_start {
            insert().await;
        }

        // Probes that walk in from the two ends would take minutes.
        outbox.wait_for_count("status = 'SENT'", 200).await;
    };
    tokio::join!(run(true), run(false));
}

/// How many requests it refuses depends on the machine's timing, so the policy's tests bound that on a simulated clock.
#[tokio::test]
async fn a_small_receiver_gets_every_row_with_few_repeats_or_retries() {
    const WORKERS: usize = 10;
    const ROWS: usize = 600;
    const WORK: Duration = Duration::from_millis(200);
    let run = async |queues: bool| {
        let outbox = Outbox::new().await;
        let mut free_at: BinaryHeap<_> = vec![Reverse(Instant::now()); WORKERS].into();
        outbox.hook.script(move |&HttpRequest { arrived, .. }| {
            let mut worker = free_at.peek_mut().unwrap();
            if worker.0 > arrived && !queues {
                return Reply::status(503);
            }
            worker.0 = worker.0.max(arrived) + WORK;
            Reply::ok().after(worker.0 - arrived)
        });
        outbox.insert_many(ROWS, "payload", "n").await;

        let _relay = with_three_retries(&outbox, "1s").set("dispatch.timeout", "3s").start().await;

        outbox.wait_for_count("status = 'SENT'", ROWS).await;
        let requests = outbox.hook.requests();
        let accepted: Vec<_> = requests.iter().filter(|it| it.reply.is_success()).map(|it| body(it)).collect();
        assert!(accepted.len() - accepted.iter().collect::<HashSet<_>>().len() < ROWS / 100);
        assert!(outbox.hook.peak_in_flight() >= WORKERS);
        assert!(outbox.count("retry_count > 0").await < ROWS / 5);
    };
    tokio::join!(run(false), run(true));
}

#[tokio::test]
async fn the_permanent_statuses_can_be_chosen() {
    let outbox = Outbox::new().await;
    outbox.hook.script(|request| Reply::status(body(request).parse().unwrap()));
    let with = |statuses| outbox.relay().set("webhooks.default.permanent_statuses", statuses);
    let _relay = with("[400, 410]").start().await;

    for status in [400, 410] {
        let id = outbox.insert(&format!("payload = '{status}'")).await;
        assert_eq!(outbox.wait_for_status(id, "FAILED").await.retry_count, 0);
    }
    let id = outbox.insert("payload = '422'").await;

    assert_eq!(outbox.wait_for_error(id, "REJECTED").await.status, "PENDING");
    assert!(refusal(&with("[200]")).await.contains("permanent_statuses: 200"));
}

#[tokio::test]
async fn large_rows_in_flight_keep_to_the_budget_and_hold_up_no_small_one() {
    const SIZE: usize = 100_000;
    let (outbox, gate) = (Outbox::new().await, Gate::closed());
    let held = Reply::ok().held_by(&gate);
    outbox.hook.script(move |request| if request.body.len() == SIZE { held.clone() } else { Reply::ok() });
    let command = outbox.relay().set("dispatch.timeout", "10m").set("dispatch.lease", "20m");
    let _relay = command.set("dispatch.max_bytes_in_flight", 10 * SIZE).start().await;

    outbox.insert_many(100, "payload", &format!("REPEAT('x', {SIZE})")).await;

    outbox.hook.wait_for_requests(10).await;
    outbox.wait_for_status(outbox.insert("payload = 'small'").await, "SENT").await;
    assert_eq!(outbox.hook.requests().len(), 11);
    gate.open();
    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 101).await;
    assert_eq!((outbox.hook.requests().len(), outbox.hook.peak_in_flight()), (101, 11));
}
