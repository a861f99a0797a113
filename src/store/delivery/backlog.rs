//! Counts the pending rows. Ended rows cost nothing, however many there are.

use std::time::Duration;

use crate::{
    row::{RowState, Status, between},
    store::{DestinationFilter, Result, Store, sql::time_literal},
};

#[derive(Debug, Clone, Copy, Default)]
pub struct Backlog {
    /// Without the scheduled ones.
    pub pending: u64,
    pub oldest_age: Duration,
    /// How long the row that came due first has waited for a claim.
    pub overdue: Duration,
    pub scheduled: u64,
    pub slow_lane: u64,
    pub held: u64,
}

impl Store {
    /// The rows of `halted` destinations have a reason to wait, so they are not overdue.
    pub async fn backlog(&self, halted: &[DestinationFilter]) -> Result<Backlog> {
        let (table, now) = (self.table(), self.now());
        let pending = format!("FROM {} WHERE {}", table.by_due_time(), table.is(Status::Pending));
        let (created_at, next) = (&table.created_at, &table.next_retry_at);
        let is_held = table.is_in(RowState::Held);
        let may_wait = halted.iter().fold(is_held.clone(), |any, it| format!("{any} OR {}", table.goes_to(it)));
        let (waits, start) = match &table.deliver_at {
            Some(at) => (format!("IFNULL({at} > {}, FALSE)", time_literal(at.latest_wall(now))), at.name.as_str()),
            None => ("FALSE".to_owned(), "NULL"),
        };
        let sql = format!(
            "SELECT SUM(NOT {waits}), SUM({waits}), SUM({}), SUM({is_held}), \
                    MIN(IF({start} IS NULL OR {start} < {created_at}, {created_at}, NULL)), \
                    MIN(IF({start} >= {created_at}, {start}, NULL)), \
                    MIN(IF({may_wait}, NULL, IFNULL(GREATEST({next}, {created_at}), {created_at}))) {pending}",
            table.is_in(RowState::SlowLane),
        );
        let mut cells = self.pool.session().await?.with_long_timeout().row(&sql).await?;
        let [pending, scheduled, slow_lane, held] = std::array::from_fn(|_| cells.number().unwrap_or(0));
        let created = cells.wall().map(|wall| created_at.past(wall, now));
        let released = cells.wall().zip(table.deliver_at.as_ref()).map(|(wall, column)| column.past(wall, now));
        let oldest_age = created.into_iter().chain(released).map(|start| between(start, now)).max().unwrap_or_default();
        let overdue = cells.wall().map_or(Duration::ZERO, |wall| between(next.past(wall, now), now));
        Ok(Backlog { pending, oldest_age, overdue, scheduled, slow_lane, held })
    }
}
