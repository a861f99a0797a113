//! An application that writes rows with ordering keys to the relay's own table, and commits lower ids late.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Result};
use tokio::time::sleep;

use super::HEAD_START;
use super::application::{Application, Inserted, WRITERS, choose_expiry};
use super::audit::Outbox;
use super::history::{Recipient, RowId};

pub const OUTBOX: Outbox = Outbox { table: "outbox", id: "id", status: "status", hours_ahead_of_utc: 0 };

const LONGEST_WAIT_FOR_RELAY: Duration = Duration::from_millis(300);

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
        let first_higher = higher_rows.ids[0];
        application.finish(overtaker, higher_rows, rng).await?;
        // The lower ids appear while the higher ones are being claimed, or being sent.
        if rng.bool() {
            sleep(Duration::from_millis(rng.u64(..4))).await;
        } else {
            wait_for_relay(overtaker, first_higher).await?;
        }
    }
    application.finish(conn, rows, rng).await
}

/// Waits until a relay has written to the row. It gives up soon, since a fault may have stopped them all.
async fn wait_for_relay(conn: &mut Conn, row: RowId) -> Result<()> {
    let untouched = format!(
        "SELECT id FROM outbox WHERE id = {row} AND status = 'PENDING' AND retry_count = 0 AND last_error IS NULL"
    );
    let began = Instant::now();
    while began.elapsed() < LONGEST_WAIT_FOR_RELAY && conn.query_first::<RowId, _>(&untouched).await?.is_some() {
        sleep(Duration::from_millis(5)).await;
    }
    Ok(())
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
