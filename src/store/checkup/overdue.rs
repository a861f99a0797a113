//! Counts the rows that are past their TTL or their retention. Each count reads at most [`COUNT_LIMIT`] rows.

use std::time::Duration;

use crate::{
    row::{Row, RowState, Status, Time},
    store::{COUNT_LIMIT, Result, RowScan, Store, sql::id_list, table::Table},
};

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub rows: u64,
    /// There are rows that were not looked at.
    pub is_partial: bool,
}

impl Table {
    /// The condition that a row's TTL had ended by `time`, as [`Row::has_expired`].
    fn expired_by(&self, time: Time, ttl: Option<Duration>) -> String {
        let by_age = ttl.map_or("FALSE".to_owned(), |ttl| {
            let (created_at, start) = (&self.created_at, time - ttl);
            let released =
                self.deliver_at.iter().map(|at| format!(" AND ({at} IS NULL OR {at} <= {})", at.literal(start)));
            format!("{created_at} <= {}{}", created_at.literal(start), released.collect::<String>())
        });
        match &self.expires_at {
            Some(at) => format!("IF({at} IS NULL, {by_age}, {at} <= {})", at.literal(time)),
            None => by_age,
        }
    }

    /// A table with the `id` of the first rows of `source`, which is what follows FROM, and whether each `matches`.
    fn first_rows(&self, source: &str, condition: &str) -> String {
        format!("(SELECT {} AS id, ({condition}) AS matches FROM {source} LIMIT {COUNT_LIMIT}) looked_at", self.id)
    }

    fn pending(&self) -> String {
        format!("{} WHERE {}", self.by_due_time(), self.is(Status::Pending))
    }
}

impl Store {
    /// The pending rows whose TTL had ended by `time`, whatever their kind.
    pub async fn count_expired(&self, time: Time) -> Result<Count> {
        let table = self.table();
        let expired = table.expired_by(time, self.rules.policies.unloaded.ttl);
        self.count_among(&table.pending(), &format!("{expired} AND NOT {}", table.is_in(RowState::Held))).await
    }

    /// Pending rows that [`count_expired`](Self::count_expired) leaves out, but whose kind may have a TTL of `ttl`.
    pub async fn expired_under(&self, ttl: Duration, time: Time, limit: usize) -> Result<Vec<Row>> {
        let table = self.table();
        let longest = self.rules.policies.unloaded.ttl;
        let condition = format!("{} AND NOT ({})", table.expired_by(time, Some(ttl)), table.expired_by(time, longest));
        let sql =
            format!("SELECT id FROM {} WHERE matches LIMIT {limit}", table.first_rows(&table.pending(), &condition));
        let found = self.pool.session().await?.with_long_timeout().rows(&sql).await?;
        let ids = found.into_iter().map(|mut cells| table.read_id(&mut cells)).collect::<Result<Vec<_>>>()?;
        self.read_rows(&format!("{} WHERE {} IN ({})", table.by_id(), table.id, id_list(&ids))).await
    }

    /// The rows of a purge's scan, which were all created more than `kept_for` ago.
    pub async fn count_past_retention(&self, scan: &RowScan, kept_for: Duration) -> Result<Count> {
        let table = self.table();
        let old = format!("{} < {}", table.created_at, table.created_at.literal(self.now() - kept_for));
        // Only conditions that the index serves, or the limit would not bound what is read.
        let source = match &table.purge_index {
            Some(index) if table.purge_index_has_status => {
                format!("{} FORCE INDEX ({index}) WHERE {} AND {old}", table.name, table.is(scan.status))
            }
            Some(index) if scan.status == Status::Sent => format!("{} FORCE INDEX ({index}) WHERE {old}", table.name),
            _ => format!("{} WHERE {}", table.by_due_time(), table.is(scan.status)),
        };
        self.count_among(&source, &scan.condition).await
    }

    async fn count_among(&self, source: &str, condition: &str) -> Result<Count> {
        let sql = format!("SELECT SUM(matches), COUNT(*) FROM {}", self.table().first_rows(source, condition));
        let mut cells = self.pool.session().await?.with_long_timeout().row(&sql).await?;
        Ok(Count { rows: cells.number().unwrap_or(0), is_partial: cells.number() == Some(COUNT_LIMIT) })
    }
}
