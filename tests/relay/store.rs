//! The store's locking, through its own API.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use outbox_relay::config::Config;
use outbox_relay::row::{self, Change, CommitTime, RowId, RowState};
use outbox_relay::store::{
    Access, Capacity, ClaimOutcome, ClaimTransaction, Claimed, Cursor, Pool, Route, Settled, Store,
};
use testkit::{Push, RentalDb, Status, eventually_some, rental_config, seoul_now};

use crate::support::{locking, outbox_row};

async fn open(db: &RentalDb, lease: &str) -> Arc<Store> {
    let mut config = Config::load(&rental_config()).unwrap();
    config.database.url = Some(db.url().into());
    config.dispatch.lease = lease.parse().unwrap();
    let pool = Pool::configure(&config, Access::Write).unwrap();
    Store::open(pool, &config).await.unwrap().into()
}

/// A store with the shipped lease, and the ids of `count` rows that are due.
async fn with_due_rows(count: usize) -> (RentalDb, Arc<Store>, Vec<u64>) {
    let db = RentalDb::new().await;
    let due = Push::to(db.add_member("token").await).next_retry_at(seoul_now());
    let ids = db.bulk_insert(count, |_| due.clone()).await;
    let store = open(&db, "45s").await;
    (db, store, ids)
}

fn row_ids(ids: &[u64]) -> Vec<RowId> {
    ids.iter().map(|&id| RowId::Integer(id.into())).collect()
}

fn claimed(outcome: &ClaimOutcome) -> Vec<Arc<Claimed>> {
    outcome.runs.concat()
}

fn claimed_ids(outcome: &ClaimOutcome) -> Vec<RowId> {
    claimed(outcome).iter().map(|claimed| claimed.row.id.clone()).collect()
}

async fn begin(store: &Arc<Store>, ids: &[RowId], room: usize) -> (ClaimTransaction, ClaimOutcome) {
    let mut transaction = store.begin_claims().await.unwrap();
    let capacity = Capacity { runs: room, rows_per_run: 1, rows: room };
    let outcome = transaction.claim(ids, capacity, |_| CommitTime::Unknown, |_| "").await.unwrap();
    (transaction, outcome)
}

async fn lease((transaction, outcome): (ClaimTransaction, ClaimOutcome)) -> ClaimOutcome {
    let rows: Vec<_> = outcome.runs.iter().flatten().map(|claimed| (&**claimed, None)).collect();
    assert!(transaction.commit(&rows).await.unwrap().refused.is_empty());
    outcome
}

async fn claim(store: &Arc<Store>, ids: &[RowId], room: usize) -> ClaimOutcome {
    lease(begin(store, ids, room).await).await
}

async fn claim_ids(store: &Arc<Store>, ids: &[u64]) -> ClaimOutcome {
    claim(store, &row_ids(ids), ids.len()).await
}

async fn claim_due(store: &Arc<Store>, limit: usize) -> ClaimOutcome {
    claim(store, &first_due(store, limit).await, limit).await
}

async fn first_due(store: &Store, limit: usize) -> Vec<RowId> {
    store.due_page(&Route(None), &Cursor::default(), limit).await.unwrap().0
}

async fn end(store: &Arc<Store>, claimed: &[Arc<Claimed>], status: row::Status) -> Vec<Settled> {
    let ended = |claimed: &Arc<Claimed>| Change::ended(&claimed.row, status, None);
    let changes: Vec<_> = claimed.iter().map(ended).collect();
    let results: Vec<_> = claimed.iter().map(Arc::as_ref).zip(&changes).collect();
    store.settle(&results).await.unwrap()
}

#[tokio::test]
async fn concurrent_claims_by_index_and_by_id_take_each_row_once() {
    let (db, store, ids) = with_due_rows(600).await;
    let by_index = async || {
        let mut taken = Vec::new();
        while let batch @ [_, ..] = &claimed_ids(&claim_due(&store, 25).await)[..] {
            taken.extend_from_slice(batch);
        }
        taken
    };
    let by_id = async || {
        let mut taken = Vec::new();
        for chunk in ids.chunks(25) {
            taken.extend(claimed_ids(&claim_ids(&store, chunk).await));
        }
        taken
    };

    let (polled, hinted) = tokio::join!(join_all([by_index(), by_index(), by_index()]), join_all([by_id(), by_id()]));

    // Two claims may both have stepped aside for a row.
    let mut taken = [polled.concat(), hinted.concat(), by_index().await].concat();
    taken.sort();
    assert_eq!(taken, row_ids(&ids));
    assert_eq!(db.rows_where("retry_count <> 1").await, []);
}

#[tokio::test]
async fn a_poll_that_passes_another_relays_held_rows_keeps_no_lock_that_their_results_need() {
    let (db, store, ids) = with_due_rows(20).await;
    let other_relay = open(&db, "45s").await;
    let (holder, held) = begin(&store, &row_ids(&ids[..10]), 10).await;
    let passing = begin(&other_relay, &first_due(&other_relay, 20).await, 20).await;

    let (held, sent) = (claimed(&held), Change::ended(&held.runs[0][0].row, row::Status::Sent, None));
    let results: Vec<_> = held.iter().map(|claimed| (&**claimed, Some(&sent))).collect();
    holder.commit(&results).await.unwrap();

    assert_eq!(claimed_ids(&lease(passing).await), row_ids(&ids[10..]));
}

#[tokio::test]
async fn an_open_claim_locks_only_its_own_batch_and_blocks_no_insert() {
    let (db, store, ids) = with_due_rows(200).await;
    let first_ten = &first_due(&store, 10).await;
    let open = begin(&store, first_ten, 10).await;

    let others = claim_due(&store, 1000).await;
    let first = db.row(ids[0]).await;
    let neighbour = Push::to(first.receiver_id).next_retry_at(first.next_retry_at);
    db.commit(neighbour).await;

    assert_eq!(claimed_ids(&others), row_ids(&ids[10..]));
    // The commit would fail if the insert had lasted until the server ended the idle session.
    let outcome = lease(open).await;
    assert_eq!(claimed_ids(&outcome), row_ids(&ids[..10]));
}

#[tokio::test]
async fn an_open_claim_of_a_thousand_scattered_ids_locks_no_other_row() {
    let (_db, store, ids) = with_due_rows(1500).await;
    let (others, scattered): (Vec<_>, Vec<_>) = ids.iter().partition(|id| *id % 3 == 0);

    let _open = begin(&store, &row_ids(&scattered), 1000).await;

    assert_eq!(claimed(&claim_ids(&store, &others).await).len(), 500);
}

#[tokio::test]
async fn a_claim_skips_locked_rows_and_takes_them_once_they_are_free() {
    let (db, store, ids) = with_due_rows(4).await;
    let mut application = locking(&db, &outbox_row(ids[0])).await;

    let by_id = claim_ids(&store, &ids[..2]).await;
    let by_index = claim_due(&store, 10).await;

    assert_eq!(by_id.seen, row_ids(&ids[1..2]));
    assert_eq!(claimed_ids(&by_id), row_ids(&ids[1..2]));
    assert_eq!(claimed_ids(&by_index), row_ids(&ids[2..]));
    application.query_drop("COMMIT").await.unwrap();
    assert_eq!(claimed_ids(&claim_due(&store, 10).await), row_ids(&ids[..1]));
}

#[tokio::test]
async fn a_claim_that_is_dropped_changes_nothing_and_frees_its_rows() {
    let (db, store, ids) = with_due_rows(1).await;
    let (before, wanted) = (db.rows().await, row_ids(&ids));

    assert_eq!(claimed_ids(&begin(&store, &wanted, 1).await.1), wanted);

    drop(locking(&db, &outbox_row(ids[0])).await);
    assert_eq!(db.rows().await, before);
}

#[tokio::test]
async fn a_claim_leases_no_more_rows_than_it_has_room_for() {
    let (db, store, ids) = with_due_rows(5).await;

    let outcome = claim(&store, &row_ids(&ids), 2).await;

    assert_eq!(outcome.runs.len(), 2);
    assert_eq!(db.rows_where("retry_count = 0").await.len(), 3);
}

#[tokio::test]
async fn a_claim_moves_next_retry_at_only_if_the_lease_needs_it() {
    let (db, store, due) = with_due_rows(1).await;
    let new = db.push(db.row(due[0]).await.receiver_id).await;
    let (due_before, new_before) = (db.row(due[0]).await, db.row(new).await);

    claim_ids(&store, &[due[0], new]).await;

    let (due_after, new_after) = (db.row(due[0]).await, db.row(new).await);
    assert_eq!(new_after.next_retry_at, new_before.next_retry_at);
    assert_eq!(due_after.next_retry_at, due_after.updated_at + Duration::from_secs(45));
    for (before, after) in [(due_before, due_after), (new_before, new_after)] {
        assert_eq!((after.status, after.retry_count), (Status::Pending, 1));
        assert!(after.updated_at > before.updated_at);
    }
}

#[tokio::test]
async fn a_claim_by_id_leaves_rows_that_are_leased_waiting_or_ended() {
    let (db, store, mut ids) = with_due_rows(1).await;
    claim_ids(&store, &ids).await;
    let push = Push::to(db.row(ids[0]).await.receiver_id);
    let later = seoul_now() + Duration::from_secs(300);
    let others = [
        push.clone().retry_count(1).last_error("UNAVAILABLE: 503"),
        push.clone().next_retry_at(later),
        push.status(Status::Sent),
    ];
    ids.extend(db.commit_all(&others).await);
    let before = db.rows().await;

    let outcome = claim_ids(&store, &ids).await;

    assert_eq!(outcome.seen, row_ids(&ids));
    assert_eq!(claimed_ids(&outcome), []);
    assert_eq!(db.rows().await, before);
}

#[tokio::test]
async fn a_holder_whose_lease_lapsed_cannot_overwrite_the_next_claim() {
    let (db, next, ids) = with_due_rows(1).await;
    let stalled = open(&db, "100ms").await;
    let lapsed = claimed(&claim_ids(&stalled, &ids).await);
    let current = eventually_some("the lease lapses", async || {
        Some(claimed(&claim_ids(&next, &ids).await)).filter(|claimed| !claimed.is_empty())
    })
    .await;
    let before = db.rows().await;

    let late = end(&stalled, &lapsed, row::Status::Failed).await;

    assert_eq!(late, [Settled::Stale]);
    assert_eq!(db.rows().await, before);
    let in_time = end(&next, &current, row::Status::Sent).await;
    assert_eq!(in_time, [Settled::Written]);
    assert_eq!(db.row(ids[0]).await.status, Status::Sent);
}

#[tokio::test]
async fn two_claims_with_one_retry_count_differ_even_in_a_whole_second_column() {
    let (db, _, ids) = with_due_rows(1).await;
    db.execute("ALTER TABLE notification_push_outbox MODIFY updated_at DATETIME NOT NULL").await;
    let store = open(&db, "45s").await;
    let first = claimed(&claim_ids(&store, &ids).await);
    let row = &first[0].row;
    let hand_back = Change::waiting(row, Some(row.created_at), Some("NOT_STARTED".into()));
    store.settle(&[(&*first[0], &hand_back)]).await.unwrap();
    let second = claimed(&claim_ids(&open(&db, "45s").await, &ids).await);

    assert_eq!(db.row(ids[0]).await.retry_count, 1);
    let repeated = end(&store, &first, row::Status::Failed).await;
    assert_eq!(repeated, [Settled::Stale]);
    let current = end(&store, &second, row::Status::Sent).await;
    assert_eq!(current, [Settled::Written]);
}

#[tokio::test]
async fn a_settle_tells_a_locked_row_from_a_deleted_or_changed_one() {
    let (db, store, ids) = with_due_rows(4).await;
    let claimed = claimed(&claim_ids(&store, &ids).await);
    let mut application = locking(&db, &outbox_row(ids[0])).await;
    db.execute(&format!(
        "DELETE FROM {}; UPDATE notification_push_outbox SET delivery_status = 'FAILED' \
         WHERE notification_push_outbox_id = {}",
        outbox_row(ids[1]),
        ids[2]
    ))
    .await;

    let states = end(&store, &claimed, row::Status::Sent).await;

    use Settled::{Locked, Stale, Written};
    assert_eq!(states, [Locked, Stale, Stale, Written]);
    application.query_drop("COMMIT").await.unwrap();
    let again = end(&store, &claimed[..1], row::Status::Sent).await;
    assert_eq!(again, [Written]);
    let statuses: Vec<_> = db.rows().await.iter().map(|row| row.status).collect();
    assert_eq!(statuses, [Status::Sent, Status::Failed, Status::Sent]);
}

#[tokio::test]
async fn last_error_stays_text_and_is_cut_to_its_column() {
    let (db, store, ids) = with_due_rows(2).await;
    let claimed = claimed(&claim_ids(&store, &ids).await);
    let texts = ["'); DELETE FROM member; -- \\ \0 ? :ids", &"😀".repeat(600)];
    let failed = |n: usize| Change::ended(&claimed[n].row, row::Status::Failed, Some(texts[n].into()));

    let results = [(&*claimed[0], &failed(0)), (&*claimed[1], &failed(1))];
    store.settle(&results).await.unwrap();

    assert_eq!(db.row(ids[0]).await.error(), texts[0]);
    assert_eq!(db.row(ids[1]).await.error(), "😀".repeat(500));
}

#[tokio::test]
async fn a_row_whose_last_try_lapsed_is_claimed_only_by_itself() {
    let (db, store, ids) = with_due_rows(2).await;
    let push = Push::to(db.row(ids[0]).await.receiver_id);
    let suspect = push.retry_count(4).next_retry_at(seoul_now());
    let suspect = db.commit(suspect).await;

    let batch = claim_due(&store, 10).await;

    let taken: HashSet<_> = claimed_ids(&batch).into_iter().collect();
    assert_eq!(taken, row_ids(&ids).into_iter().collect());
    assert_eq!(batch.alone, row_ids(&[suspect]));
    let alone = claim_ids(&store, &[suspect]).await;
    assert_eq!(claimed_ids(&alone), batch.alone);
}

#[tokio::test]
async fn the_server_and_the_relay_read_each_state_alike() {
    use RowState::*;
    let cases = [
        (0, None, New),
        (0, Some(""), New),
        (0, Some("  "), New),
        (0, Some("ZONE_MISMATCH: UTC puts this new row's created_at +09:00 from"), New),
        (0, Some("ZONE_MISMATCH: Asia/Seoul puts this new row's created_at -09:00 from"), Held),
        (1, None, Leased),
        (4, Some(""), Leased),
        (0, Some("BLOCKED: waits for another row with its ordering key"), Blocked),
        (2, Some("BLOCKED: waits for another row with its ordering key"), Blocked),
        (4, Some("UNAVAILABLE (slow lane): HTTP 503"), SlowLane),
        (1, Some("REJECTED: it says (slow lane)"), Waiting),
        (0, Some("REPLAYED: waits for its first new try"), Waiting),
        (0, Some("a writer's note"), Waiting),
    ];
    let (db, store, _) = with_due_rows(0).await;
    let push = Push::to(db.add_member("token").await);

    for (retry_count, last_error, state) in cases {
        let push = last_error.into_iter().fold(push.clone().retry_count(retry_count), Push::last_error);
        let id = db.commit(push).await;

        assert_eq!(store.find(&row_ids(&[id])[0]).await.unwrap().unwrap().state, state, "{last_error:?}");
        for asked in [New, Leased, Waiting, SlowLane, Blocked, Held, Ended] {
            let found = store.next_ids(&mut store.rows_in(asked), 1).await.unwrap();
            assert_eq!(found.len(), usize::from(asked == state), "{last_error:?} as {asked:?}");
        }
        db.execute(&format!("DELETE FROM {}", outbox_row(id))).await;
    }
}

#[tokio::test]
async fn a_result_whose_claim_was_lost_is_written_unless_the_row_was_claimed_again() {
    let (db, store, ids) = with_due_rows(2).await;
    let (transaction, lost) = begin(&store, &row_ids(&ids), 2).await;
    drop(transaction);
    drop(locking(&db, "notification_push_outbox").await);
    let other = open(&db, "45s").await;
    eventually_some("another relay has claimed a row", async || claim_ids(&other, &ids[1..]).await.runs.pop()).await;

    assert_eq!(claimed_ids(&claim_due(&store, 10).await), [], "its own relay leaves it alone");
    assert_eq!(end(&store, &claimed(&lost), row::Status::Sent).await, [Settled::Written, Settled::Stale]);
}
