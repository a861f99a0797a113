//! Triggers that record every committed UPDATE and who made it. The relay knows nothing of them.

use chrono::NaiveDateTime;
use testkit::{Database, eventually_some};

use super::history::{Change, History, RowId, Slot, TokenChange};

/// What the two outbox tables call the same things.
#[derive(Clone, Copy)]
pub struct Outbox {
    pub table: &'static str,
    pub id: &'static str,
    pub status: &'static str,
    pub hours_ahead_of_utc: u32,
}

const USER_PREFIX: &str = "relay";

pub fn user_of(slot: Slot) -> String {
    format!("{USER_PREFIX}{slot}")
}

fn slot_of(user: &str) -> Option<Slot> {
    user.strip_prefix(USER_PREFIX)?.split('@').next()?.parse().ok()
}

/// Every session that writes is in UTC, so `SYSDATE` is too.
pub async fn watch_outbox(db: &Database, outbox: Outbox) {
    let Outbox { table, id, status, hours_ahead_of_utc } = outbox;
    let offset = format!("INTERVAL {hours_ahead_of_utc} HOUR");
    db.execute(&format!(
        "CREATE TABLE audit (seq SERIAL, id BIGINT, author VARCHAR(64), at DATETIME(6), status VARCHAR(8), \
             retry_count INT, cause VARCHAR(500), next_retry_at DATETIME(6), updated_at DATETIME(6)); \
         CREATE TRIGGER audit AFTER UPDATE ON {table} FOR EACH ROW INSERT INTO audit VALUES \
             (NULL, NEW.{id}, USER(), SYSDATE(6), NEW.{status}, NEW.retry_count, \
              SUBSTRING_INDEX(NEW.last_error, ':', 1), NEW.next_retry_at - {offset}, NEW.updated_at - {offset})"
    ))
    .await;
}

pub async fn watch_tokens(db: &Database) {
    db.execute(
        "CREATE TABLE token_audit (seq SERIAL, member_id BIGINT, author VARCHAR(64), at DATETIME(6), \
             old_token VARCHAR(255), new_token VARCHAR(255)); \
         CREATE TRIGGER token_audit AFTER UPDATE ON member FOR EACH ROW INSERT INTO token_audit VALUES \
             (NULL, NEW.member_id, USER(), SYSDATE(6), OLD.fcm_token, NEW.fcm_token)",
    )
    .await;
}

/// Waits until this relay has leased the row, or the row has ended without that.
pub async fn ended_with_no_lease(db: &Database, row: RowId, slot: Slot) -> bool {
    let is_lease = format!("author LIKE '{}@%' AND status = 'PENDING' AND cause IS NULL", user_of(slot));
    let sql =
        format!("SELECT {is_lease} FROM audit WHERE id = {row} AND ({is_lease} OR status <> 'PENDING') ORDER BY seq");
    !eventually_some("the row is leased or has ended", async || db.query::<bool>(&sql).await.first().copied()).await
}

pub async fn read_outbox(db: &Database, outbox: Outbox, history: &mut History) {
    type Entry = (u64, String, NaiveDateTime, String, u32, Option<String>, NaiveDateTime, NaiveDateTime);
    let sql = "SELECT id, author, at, status, retry_count, cause, next_retry_at, updated_at FROM audit ORDER BY seq";
    for (id, author, at, status, retry_count, cause, next_retry_at, updated_at) in db.query::<Entry>(sql).await {
        history.changes.entry(id).or_default().push(Change {
            slot: slot_of(&author).expect("only relays update the outbox"),
            at: at.and_utc(),
            status,
            retry_count,
            cause,
            next_retry_at: next_retry_at.and_utc(),
            updated_at: updated_at.and_utc(),
        });
    }
    let Outbox { table, id, status, .. } = outbox;
    history.table.extend(db.query::<(u64, String)>(&format!("SELECT {id}, {status} FROM {table}")).await);
}

pub async fn read_tokens(db: &Database) -> Vec<TokenChange> {
    type Entry = (u64, String, NaiveDateTime, Option<String>, Option<String>);
    let sql = "SELECT member_id, author, at, old_token, new_token FROM token_audit ORDER BY seq";
    let change = |(member, author, at, old, new): Entry| TokenChange {
        member,
        slot: slot_of(&author),
        at: at.and_utc(),
        old,
        new,
    };
    db.query(sql).await.into_iter().map(change).collect()
}
