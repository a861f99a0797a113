//! Frees the rows that were held for their time zone.

use crate::{
    row::{Cause, Change, RowState},
    store::{Result, Store},
};

const BATCH: usize = 1000;

impl Store {
    /// Whether new rows have cleared the time zone of suspicion since the last call.
    pub fn take_zone_cleared(&self) -> bool {
        self.zone_guard.lock().take_cleared()
    }

    /// Makes every held row due now. Returns how many there were.
    pub async fn release_held(&self) -> Result<usize> {
        let table = self.table();
        let mut scan = self.rows_in(RowState::Held);
        let is_held = scan.condition.clone();
        let mut count = 0;
        while let ids @ [_, ..] = &self.next_ids(&mut scan, BATCH).await?[..] {
            let (mut session, now) = (self.pool.transaction().await?, self.now());
            let (columns, rows) = (table.row_columns(), format!("{} WHERE {}", table.by_id(), table.has_id(ids)));
            let locked =
                session.rows(&format!("SELECT {columns} FROM {rows} AND {is_held} FOR UPDATE SKIP LOCKED")).await?;
            let rows = locked.into_iter().map(|mut cells| table.read_found(&mut cells, now));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            let Some(first) = rows.first() else { continue };
            // With a `last_error` a row is no longer new, so it is not held again.
            let reason = format!("{}: it was held, but other new rows show no wrong time zone", Cause::NotStarted);
            let change = Change::waiting(first, Some(now), Some(reason));
            let writes: Vec<_> = rows.iter().map(|row| table.write(row, &change, now)).collect();
            count += rows.len() - table.commit(session, &writes, None, "").await?.len();
        }
        Ok(count)
    }
}
