//! An upgrade: this relay takes over the released one's files and tables, or shares a table with it. `.ci/run` builds the released one.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::join_all;
use testkit::{FakeFcm, FakeWebhook, Mysql, Push, RelayCommand, Reply, eventually, rental_config, scratch_dir};

use crate::{
    outbox::{Outbox, money_for, shipped, with_webhook},
    probes::{assert_no_retry_spent, due_push},
    support::{relay, stack},
};

const WRITERS: usize = 4;
const KEYS_A_WRITER: usize = 10;
/// Rows in each of a writer's commits.
const BATCH: usize = 10;
/// The writers go on until each relay has sent this many rows, and a tenth of all.
const FEWEST_EACH: usize = 500;

fn released_relay() -> RelayCommand {
    let binary = std::env::var_os("OUTBOX_TEST_RELEASED").expect("OUTBOX_TEST_RELEASED names the released binary");
    RelayCommand::new(PathBuf::from(binary))
}

/// The config that the released `init` writes into `folder`.
async fn released_config(preset: &str, folder: &Path) -> PathBuf {
    let file = folder.join("relay.toml");
    released_relay().config(&file).output(&["init", "--preset", preset]).await.expect_success();
    file
}

fn is_fair(counts: [usize; 2]) -> bool {
    counts.iter().all(|count| *count >= FEWEST_EACH.max(counts.iter().sum::<usize>() / 10))
}

#[tokio::test]
#[ignore = "needs the released binary; see .ci/run"]
async fn the_released_relay_and_this_one_send_each_row_once_and_keep_each_key_in_order() {
    let (outbox, old_hook) = (Outbox::new().await, FakeWebhook::start());
    let hooks = [&old_hook, &outbox.hook];
    for (seed, hook) in (0..).zip(hooks) {
        let mut random = fastrand::Rng::with_seed(seed);
        hook.script(move |_| match random.u8(..50) {
            0..2 => Reply::status(503),
            // Slower than the hold, so that both relays meet leases too.
            2 => Reply::ok().after(Duration::from_millis(80)),
            _ => Reply::ok().after(Duration::from_millis(random.u64(..4))),
        });
    }
    let old = released_relay().without_fcm().database(&outbox.db).config(shipped("config/webhook.toml"));
    let commands = [with_webhook(old, "default", &old_hook.url()), outbox.relay()].map(|command| {
        command.set("retry.backoff", "[]").set("retry.slow_lane", "20ms").set("poller.interval", "50ms")
    });
    let _relays = join_all(commands.iter().map(RelayCommand::start)).await;

    // Each key has one writer, so its rows commit in the order of their ids. The first writer's first key is hot.
    let mut rounds = 0;
    eventually("both relays have sent a fair share", async || {
        let write = async |writer: usize| {
            let row = |n: usize| match (rounds * BATCH + n, n % 5) {
                (_, 0) => "('', NULL)".to_owned(),
                (_, 1..4) if writer == 0 => "('hot', 'hot')".to_owned(),
                (step, _) => format!("('{writer}-{0}', '{writer}-{0}')", step / 3 % KEYS_A_WRITER),
            };
            let rows = (0..BATCH).map(row).collect::<Vec<_>>().join(", ");
            outbox.db.execute(&format!("INSERT INTO outbox (payload, ordering_key) VALUES {rows}")).await;
        };
        join_all((0..WRITERS).map(write)).await;
        rounds += 1;
        is_fair(hooks.map(|hook| hook.requests().len()))
    })
    .await;

    let rows = rounds * WRITERS * BATCH;
    outbox.wait_for_count("status = 'SENT'", rows).await;
    let mut requests = hooks.map(FakeWebhook::requests).concat();
    requests.sort_by_key(|request| request.arrived);
    let (mut accepted, mut last_of_key) = (Vec::new(), HashMap::new());
    for request in &requests {
        let id: u64 = request.header("webhook-id").unwrap().split('-').next().unwrap().parse().unwrap();
        let is_accepted = request.reply.is_success();
        accepted.extend(is_accepted.then_some(id));
        if let Some((last, was_accepted)) = last_of_key.insert(&request.body, (id, is_accepted))
            && !request.body.is_empty()
        {
            assert!(if was_accepted { id > last } else { id == last }, "row {id} came after row {last}");
        }
    }
    accepted.sort_unstable();
    assert_eq!(accepted, outbox.db.query::<u64>("SELECT id FROM outbox ORDER BY id").await);
    assert!(requests.len() > rows, "no request failed");
}

#[tokio::test]
#[ignore = "needs the released binary; see .ci/run"]
async fn the_released_relay_and_this_one_send_each_push_once() {
    let (stack, old_fcm) = (stack().await, FakeFcm::start());
    let (db, fakes) = (&stack.db, [&old_fcm, &stack.fcm]);
    let members = db.add_members(WRITERS).await;
    let commands = [released_relay().config(rental_config()).database(db).fcm(&old_fcm), stack.relay()]
        .map(|command| command.set("poller.interval", "50ms"));
    let _relays = join_all(commands.iter().map(RelayCommand::start)).await;

    eventually("both relays have sent a fair share", async || {
        let write = async |member: &u64| db.commit_all(&[Push::to_all(&[*member; BATCH]), due_push(*member)]).await;
        join_all(members.iter().map(write)).await;
        is_fair(fakes.map(FakeFcm::request_count))
    })
    .await;

    let unsent = "SELECT COUNT(*) FROM notification_push_outbox WHERE delivery_status <> 'SENT'";
    eventually("every row is SENT", async || db.value::<u64>(unsent).await == 0).await;
    let mut sent: Vec<_> = fakes.iter().flat_map(|fcm| fcm.requests()).map(|request| request.id).collect();
    sent.sort_unstable();
    let all = "SELECT notification_push_outbox_id FROM notification_push_outbox ORDER BY 1";
    assert_eq!(sent, db.query::<u64>(all).await);
    assert_no_retry_spent(db).await;
}

#[tokio::test]
#[ignore = "needs the released binary; see .ci/run"]
async fn the_released_presets_and_their_table_deliver_before_and_after_migrate() {
    const ENDED: &str = "SELECT CONCAT_WS('|', id, kind, payload, status, retry_count, last_error, created_at, \
        updated_at) FROM outbox WHERE id <= 3 ORDER BY id";
    for preset in ["transfer", "webhook", "stdout"] {
        let (outbox, fcm) = (Outbox::without_table(&Mysql::shared().await).await, FakeFcm::start());
        let folder = scratch_dir();
        let config = released_config(preset, folder.path()).await;
        let [old, new] = [released_relay(), relay()].map(|command| {
            let command = command.config(&config).database(&outbox.db);
            match preset {
                "transfer" => command.fcm(&fcm),
                "webhook" => with_webhook(command.without_fcm(), "default", &outbox.hook.url()),
                _ => command.without_fcm(),
            }
            .unset("dispatch.destination")
        });
        old.output(&["migrate"]).await.expect_success();
        let tokens = "CREATE TABLE push_tokens (user_id VARCHAR(191) PRIMARY KEY, token VARCHAR(255) NULL) \
            SELECT '1' AS user_id, 'token-1' AS token";
        outbox.db.execute(tokens).await;
        for status in ["SENT", "FAILED", "EXPIRED"] {
            outbox.insert(&format!("{}, status = '{status}'", money_for(1))).await;
        }
        let ended = outbox.db.query::<String>(ENDED).await;

        for command in ["doctor", "migrate"] {
            new.output(&[command]).await.expect_success();
            let waiting = outbox.insert(&money_for(1)).await;
            let relay = new.start().await;
            for id in [waiting, outbox.insert(&money_for(1)).await] {
                outbox.wait_for_status(id, "SENT").await;
            }
            relay.terminate().await;
            let delivered = fcm.request_count() + outbox.hook.requests().len();
            let expected = if command == "doctor" || preset == "stdout" { 2 } else { 4 };
            assert_eq!(delivered + relay.stdout().lines().count(), expected, "{preset}, after {command}");
        }
        assert_eq!(outbox.db.query::<String>(ENDED).await, ended, "{preset}");
    }
}

#[tokio::test]
#[ignore = "needs the released binary; see .ci/run"]
async fn the_released_rental_preset_gives_the_same_push_as_it_did() {
    let (stack, folder) = (stack().await, scratch_dir());
    let config = released_config("rental", folder.path()).await;
    let member = stack.db.add_members(1).await[0];
    for (pushes, command) in (1..).zip([released_relay(), relay()]) {
        let relay = command.config(&config).database(&stack.db).fcm(&stack.fcm).start().await;
        stack.db.commit_all(&[due_push(member)]).await;
        eventually("the push arrives", async || stack.fcm.request_count() == pushes).await;
        relay.terminate().await;
    }

    let [old, new] = [0, 1].map(|index| {
        let request = &stack.fcm.requests()[index];
        let mut data = request.data.clone();
        assert_eq!(data.remove("outbox_id"), Some(request.id.to_string()));
        (request.token.clone(), data)
    });
    assert_eq!(new, old);
}
