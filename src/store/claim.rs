//! Claims rows: locks them without waiting, judges each, and commits the leases.

use std::time::{Duration, Instant};

use super::{
    Cursor, Result, Route, Store,
    ordering::{RELEASE_KEYS, Turn},
    pool::Session,
    sql::time_literal,
};
use crate::row::{Cause, Change, Disposition, Newness, Row, RowId, Settlement, Time, Verdict, between};

#[derive(Clone, Copy)]
pub enum Selection<'a> {
    Ids(&'a [RowId]),
    /// Up to `limit` due rows along the due index.
    Due {
        route: &'a Route,
        after: &'a Cursor,
        limit: usize,
    },
}

/// A row under this relay's lease. Only it can be settled.
#[derive(Debug)]
pub struct Claimed {
    /// As it was before the claim. Boxed, because each step of an attempt would otherwise copy it.
    pub row: Box<Row>,
    /// `retry_count` and `updated_at` as the claim wrote them.
    pub(super) fence: (u32, Time),
    moment: Moment,
}

/// A reading of the database's clock, which lies between two instants of the relay's.
#[derive(Debug, Clone, Copy)]
struct Moment {
    time: Time,
    asked: Instant,
    answered: Instant,
}

impl Claimed {
    pub fn claimed_at(&self) -> Time {
        self.moment.time
    }

    /// The database's clock, never ahead of it.
    pub fn now(&self) -> Time {
        self.moment.time + self.moment.answered.elapsed()
    }

    /// An instant no later than the one at which the database's clock shows `time`.
    pub fn instant_of(&self, time: Time) -> Instant {
        const FAR: Duration = Duration::from_secs(86_400);
        self.moment.asked + between(self.moment.time, time).min(FAR)
    }
}

/// A claim that is decided but not yet committed.
pub struct Claim {
    session: Session,
    statements: String,
    holds_keys: bool,
    outcome: ClaimOutcome,
}

#[derive(Default)]
pub struct ClaimOutcome {
    pub claimed: Vec<Claimed>,
    /// Expired or held with no attempt.
    pub settled: Vec<(Row, Settlement)>,
    /// Every row that was locked, whatever became of it.
    pub seen: Vec<RowId>,
    /// Due rows whose ordering key another claim was holding.
    pub contended: Vec<RowId>,
    /// Due rows that must be claimed by themselves.
    pub alone: Vec<RowId>,
    /// When the first of the rows that were not due will be.
    pub next_due: Option<Time>,
    /// Where a scan goes on, if there may be more.
    pub cursor: Option<Cursor>,
}

impl Claim {
    pub fn ids(&self) -> Vec<RowId> {
        self.outcome.claimed.iter().map(|claimed| claimed.row.id.clone()).collect()
    }

    pub async fn commit(self) -> Result<ClaimOutcome> {
        self.session.commit_then(&self.statements, if self.holds_keys { RELEASE_KEYS } else { "" }).await?;
        Ok(self.outcome)
    }
}

impl Store {
    /// Leases at most `room` of the selected rows. It expires and holds rows even with no room.
    pub async fn claim(
        &self,
        selection: Selection<'_>,
        room: usize,
        newness: impl Fn(&RowId) -> Newness,
    ) -> Result<Claim> {
        let (table, rules) = (self.table(), &self.rules);
        let mut session = self.pool.transaction().await?;
        let mut outcome = ClaimOutcome::default();
        let (rows, moment) = self.lock(&mut session, selection, &mut outcome).await?;
        let now = moment.time;
        let in_grace = self.pool.is_in_grace();

        let (mut due, mut waiting) = (Vec::new(), Vec::new());
        let mut due_later =
            |time: Time| outcome.next_due = Some(outcome.next_due.map_or(time, |first| first.min(time)));
        for row in rows {
            match rules.judge(&row, now, newness(&row.id)) {
                Verdict::Send | Verdict::Settle(_) if in_grace && row.is_unsettled() => {}
                Verdict::Send => due.push(row),
                Verdict::Settle(settlement) => outcome.settled.push((row, settlement)),
                Verdict::Leave(due_at) => due_at.into_iter().for_each(&mut due_later),
                Verdict::Postpone(due_at) => {
                    due_later(due_at);
                    waiting.push((Change::waiting(&row, Some(due_at), None), row));
                }
            }
        }

        let holds_keys = due.iter().any(|row| row.ordering_key.is_some());
        let turns = table.turns(&mut session, &due, now).await?;
        let mut sendable = Vec::with_capacity(due.len());
        for (row, turn) in due.into_iter().zip(turns) {
            match turn {
                Turn::Go => sendable.push(row),
                Turn::Contended => outcome.contended.push(row.id),
                Turn::Wait if row.cause() == Some(Cause::Blocked) && row.next_retry_at > Some(now) => {}
                Turn::Wait => waiting.push((rules.block(&row, now), row)),
            }
        }
        if sendable.len() > room {
            // A probe tells most if its row has not failed before.
            sendable.sort_by_key(|row| (!row.is_untouched(), row.updated_at));
            sendable.truncate(room);
        }
        if sendable.len() > 1 {
            outcome.alone = sendable.extract_if(.., |row| rules.must_go_alone(row)).map(|row| row.id).collect();
        }

        let leases: Vec<_> = sendable.iter().map(|row| rules.lease(row, now)).collect();
        let settled = outcome.settled.iter().map(|(row, Settlement { disposition, change, .. })| {
            // A hold doubts the zone, so it writes no time of its own.
            table.write(row, change, if *disposition == Disposition::Held { row.created_at } else { now })
        });
        let writes: Vec<_> = (sendable.iter().zip(&leases).map(|(row, lease)| table.write(row, lease, now)))
            .chain(waiting.iter().map(|(change, row)| table.write(row, change, now)))
            .chain(settled)
            .collect();
        let fences: Vec<_> = writes[..leases.len()]
            .iter()
            .map(|lease| (lease.change.retry_count.min(table.most_retries), lease.stamp))
            .collect();
        let statements = table.updates(writes);
        outcome.claimed =
            sendable.into_iter().zip(fences).map(|(row, fence)| Claimed { row: row.into(), fence, moment }).collect();
        Ok(Claim { session, statements, holds_keys, outcome })
    }

    async fn lock(
        &self,
        session: &mut Session,
        selection: Selection<'_>,
        outcome: &mut ClaimOutcome,
    ) -> Result<(Vec<Row>, Moment)> {
        let table = self.table();
        let (rows_wanted, limit) = match selection {
            Selection::Ids(ids) => (format!("{} WHERE {}", table.by_id(), table.has_id(ids)), None),
            Selection::Due { route, after, limit } => {
                let due =
                    format!("{} <= {}", table.next_retry_at, time_literal(table.next_retry_at.latest_wall(self.now())));
                let due = if table.next_retry_at.nullable {
                    format!("({} IS NULL OR {due})", table.next_retry_at)
                } else {
                    due
                };
                (table.page(route, after, &format!("{due} AND NOT {}", self.is_held(&table)), limit), Some(limit))
            }
        };
        let sql = format!("SELECT UTC_TIMESTAMP(6), {} FROM {rows_wanted} FOR UPDATE SKIP LOCKED", table.row_columns());
        let asked = Instant::now();
        let locked = session.rows(&sql).await?;

        let (mut rows, mut now, mut last_wall) = (Vec::with_capacity(locked.len()), None, None);
        let answered = Instant::now();
        for mut cells in locked {
            let time = match now {
                Some(time) => (cells.bytes(), time).1,
                None => *now.insert(cells.utc()?),
            };
            let (row, wall) = table.read_row(&mut cells, time)?;
            outcome.seen.push(row.id.clone());
            rows.push(row);
            last_wall = wall;
        }
        outcome.cursor =
            rows.last().filter(|_| Some(rows.len()) == limit).map(|row| Cursor::after(last_wall, row.id.clone()));
        Ok((rows, Moment { time: now.unwrap_or_else(|| self.now()), asked, answered }))
    }
}
