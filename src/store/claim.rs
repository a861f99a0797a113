//! Claims rows: locks them without waiting, judges each, and commits the leases.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    Cursor, Error, Result, Route, Store,
    ordering::{RELEASE_KEYS, Turn},
    pool::Session,
    settle::Fence,
    sql::time_literal,
    writes::{Refusals, RowWrite},
};
use crate::row::{Change, Disposition, Newness, Row, RowId, RowState, Settlement, Time, Verdict, between};

const QUARANTINE: Duration = Duration::from_secs(30);
const MOST_QUARANTINED: usize = 10_000;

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
    pub(super) fence: Fence,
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

/// Rows that the table refused a claim's write for, and until when claims pass over them.
pub(super) type Quarantine = HashMap<RowId, Instant>;

/// A claim that is decided but not yet committed.
pub struct Claim<'a> {
    store: &'a Store,
    session: Session,
    moment: Moment,
    holds_keys: bool,
    to_lease: Vec<Row>,
    /// Postponed or blocked.
    to_wait: Vec<(Row, Change)>,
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
    /// Rows whose write a constraint or a trigger refused.
    pub refused: HashMap<RowId, Error>,
    /// When the first of the rows that were not due will be.
    pub next_due: Option<Time>,
    /// Where a scan goes on, if there may be more.
    pub cursor: Option<Cursor>,
}

impl Claim<'_> {
    pub fn ids(&self) -> Vec<RowId> {
        self.to_lease.iter().map(|row| row.id.clone()).collect()
    }

    pub async fn commit(self) -> Result<ClaimOutcome> {
        let Self { store, session, moment, holds_keys, to_lease, to_wait, mut outcome } = self;
        let (table, now) = (store.table(), moment.time);
        let leases: Vec<_> = to_lease.iter().map(|row| store.rules.lease(row, now)).collect();
        let settled = outcome.settled.iter().map(|(row, Settlement { disposition, change, .. })| {
            // A hold doubts the zone, so it writes no time of its own.
            table.write(row, change, if *disposition == Disposition::Held { row.created_at } else { now })
        });
        let writes: Vec<_> = (to_lease.iter().zip(&leases).map(|(row, lease)| table.write(row, lease, now)))
            .chain(to_wait.iter().map(|(row, change)| table.write(row, change, now)))
            .chain(settled)
            .collect();
        let Refusals { capped, refused } =
            table.commit(session, &writes, if holds_keys { RELEASE_KEYS } else { "" }).await?;

        let fence = |(row, write): (&Row, &RowWrite<'_>)| Fence {
            retry_count: if capped.contains(&row.id) { row.retry_count } else { write.retry_count },
            lease_end: write.change.next_retry_at.map(|end| table.next_retry_at.ceiling(end)).or(row.next_retry_at),
            updated_at: write.updated_at,
        };
        let fences: Vec<_> = to_lease.iter().zip(&writes).map(fence).collect();
        let claimed = to_lease.into_iter().zip(fences).map(|(row, fence)| Claimed { row: row.into(), fence, moment });
        outcome.claimed = claimed.filter(|claimed| !refused.contains_key(&claimed.row.id)).collect();
        outcome.settled.retain(|(row, _)| !refused.contains_key(&row.id));
        let mut quarantine = store.quarantine.lock();
        let room = MOST_QUARANTINED.saturating_sub(quarantine.len());
        quarantine.extend(refused.keys().take(room).map(|id| (id.clone(), Instant::now() + QUARANTINE)));
        outcome.refused = refused;
        Ok(outcome)
    }
}

impl Store {
    /// Leases at most `room` of the selected rows. It expires and holds rows even with no room.
    pub async fn claim(
        &self,
        selection: Selection<'_>,
        room: usize,
        newness: impl Fn(&RowId) -> Newness,
    ) -> Result<Claim<'_>> {
        let (table, rules) = (self.table(), &self.rules);
        let mut session = self.pool.transaction().await?;
        let mut outcome = ClaimOutcome::default();
        let (rows, moment) = self.lock(&mut session, selection, &mut outcome).await?;
        let now = moment.time;
        let in_grace = self.pool.is_in_grace();

        let (mut due, mut to_wait) = (Vec::new(), Vec::new());
        let mut due_later =
            |time: Time| outcome.next_due = Some(outcome.next_due.map_or(time, |first| first.min(time)));
        for (row, verdict) in self.judge(rows, now, newness) {
            match verdict {
                Verdict::Send | Verdict::Settle(_) if in_grace && row.state == RowState::Leased => {}
                Verdict::Send => due.push(row),
                Verdict::Settle(settlement) => outcome.settled.push((row, settlement)),
                Verdict::Leave(due_at) => due_at.into_iter().for_each(&mut due_later),
                Verdict::Postpone(due_at) => {
                    due_later(due_at);
                    let change = rules.postpone(&row, due_at);
                    to_wait.push((row, change));
                }
            }
        }

        let holds_keys = due.iter().any(|row| row.ordering_key.is_some());
        let turns = table.turns(&mut session, &due, now).await?;
        let mut to_lease = Vec::with_capacity(due.len());
        for (row, turn) in due.into_iter().zip(turns) {
            match turn {
                Turn::Go => to_lease.push(row),
                Turn::Contended => outcome.contended.push(row.id),
                Turn::Wait if row.state == RowState::Blocked && row.next_retry_at > Some(now) => {}
                Turn::Wait => {
                    let change = rules.block(&row, now);
                    to_wait.push((row, change));
                }
            }
        }
        if to_lease.len() > room {
            // A probe tells most if its row has not failed before.
            to_lease.sort_by_key(|row| (row.was_tried(), row.updated_at));
            to_lease.truncate(room);
        }
        if to_lease.len() > 1 {
            outcome.alone = to_lease.extract_if(.., |row| rules.must_go_alone(row)).map(|row| row.id).collect();
        }
        Ok(Claim { store: self, session, moment, holds_keys, to_lease, to_wait, outcome })
    }

    fn judge(&self, rows: Vec<Row>, now: Time, newness: impl Fn(&RowId) -> Newness) -> Vec<(Row, Verdict)> {
        let shift = |row: &Row| newness(&row.id).shift(row, now).filter(|_| self.rules.guards_zone);
        let shifts: Vec<_> = rows.iter().map(shift).collect();
        let mut zone_guard = self.zone_guard.lock();
        zone_guard.observe(shifts.iter().flatten().copied());
        let mut quarantine = self.quarantine.lock();
        quarantine.retain(|_, until| *until > Instant::now());

        let judge = |(row, shift): (Row, Option<_>)| {
            let verdict = self.rules.judge(&row, now, shift.and_then(|shift| zone_guard.wrong_zone(shift)));
            (row, verdict)
        };
        rows.into_iter().zip(shifts).filter(|(row, _)| !quarantine.contains_key(&row.id)).map(judge).collect()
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
                (
                    table.page(route, after, &format!("{due} AND NOT {}", table.is_in(RowState::Held)), limit),
                    Some(limit),
                )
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
