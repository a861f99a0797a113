//! An application that writes rows with ordering keys to the relay's own table, and commits lower ids late.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Result};
use tokio::time::sleep;

use super::HEAD_START;
use super::application::{Application, Inserted, WRITERS, choose_expiry};
use super::audit::Outbox;
use super::history::Recipient;

pub const OUTBOX: Outbox = Outbox { table: "outbox", id: "id", status: "status", hours_ahead_of_utc: 0 };

/// Writes until the run stops.
pub async fn write(application: &Application, rng: &mut Rng) {
    let writer = |_| {
        let mut rng = rng.fork();
        application.repeat(async move |conns| write_batch(application, conns, &mut rng).await)
    };
    join_all((0..WRITERS).map(writer)).await;
}

async fn write_batch(application: &Application, [conn, overtaker]: &mut [Conn; 2], rng: &mut Rng) -> Result<()> {
    let count = application.next_batch(rng).await;
    let is_overtaken = rng.bool();
    let count = if is_overtaken { count.div_ceil(2) } else { count };
    let keys: Vec<_> = (0..count).map(|_| rng.usize(..application.plan.recipients)).collect();

    let rows = insert(application, conn, &keys, rng).await?;
    if is_overtaken {
        let higher_rows = insert(application, overtaker, &keys, rng).await?;
        application.finish(overtaker, higher_rows, rng).await?;
        // The lower ids appear while the higher ones are being claimed, or being sent.
        let longest = if rng.bool() { 4 } else { 40 };
        sleep(Duration::from_millis(rng.u64(..longest))).await;
    }
    application.finish(conn, rows, rng).await
}

async fn insert(application: &Application, conn: &mut Conn, keys: &[usize], rng: &mut Rng) -> Result<Inserted> {
    let expires_at = choose_expiry(rng);
    let times = format!("'{}', NOW(6) + INTERVAL {} SECOND", expires_at.naive_utc(), HEAD_START.as_secs());
    let values: Vec<_> = keys.iter().map(|key| format!("('{{}}', 'key-{key}', {times})")).collect();
    conn.query_drop("BEGIN").await?;
    let columns = "payload, ordering_key, expires_at, next_retry_at";
    conn.query_drop(format!("INSERT INTO outbox ({columns}) VALUES {}", values.join(","))).await?;
    let first_id = conn.last_insert_id().expect("the first row's id");
    Ok(application.inserted(first_id, keys.iter().copied().map(Recipient::Key), expires_at))
}
