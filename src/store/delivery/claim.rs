//! A transaction that claims rows. It locks them without waiting and judges each. When it commits, it writes each
//! row once: its result, or a lease if it has none yet.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{
    row::{Change, ClaimAction, CommitTime, Row, RowId, RowState, Settlement, Status, Time},
    store::{
        Claimed, Error, Result, Store,
        connection::pool::Session,
        delivery::{
            claimed::ClockReading,
            runs::{LockedKeys, RELEASE_KEYS, Successor},
        },
    },
};

const QUARANTINE: Duration = Duration::from_secs(30);
const MOST_QUARANTINED: usize = 10_000;

/// How much one claim may take.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub runs: usize,
    pub rows_per_run: usize,
    /// In all runs together, if there are several and as long as each has one.
    pub rows: usize,
}

/// Rows that the table refused a claim's write for, and until when claims pass over them.
pub(in crate::store) type Quarantine = HashMap<RowId, Instant>;

/// Dropping it rolls it back.
pub struct ClaimTransaction {
    pub(in crate::store) store: Arc<Store>,
    pub(in crate::store) session: Session,
    pub(in crate::store) locked_keys: LockedKeys,
    /// For the rows that get no attempt: expired, held, postponed or blocked.
    changes: HashMap<RowId, (Row, Change, Time)>,
    /// The rows whose results were written ahead of the commit.
    written: HashSet<RowId>,
}

#[derive(Default)]
pub struct ClaimOutcome {
    /// Each is one row, or an ordering key's next rows in their order.
    pub runs: Vec<Vec<Arc<Claimed>>>,
    /// How many rows the runs could have had, with no limit on all of them together.
    pub rows_wanted: usize,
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
}

pub struct Committed {
    /// Rows whose write a constraint or a trigger refused.
    pub refused: HashMap<RowId, Error>,
    pub successors: Vec<Successor>,
}

impl Store {
    /// The caller limits how many are open at once.
    pub async fn begin_claims(self: &Arc<Self>) -> Result<ClaimTransaction> {
        Ok(ClaimTransaction {
            store: self.clone(),
            session: self.pool.unlimited_transaction().await?.surviving_refusals(),
            locked_keys: LockedKeys::new(self.clone()),
            changes: HashMap::new(),
            written: HashSet::new(),
        })
    }
}

impl ClaimTransaction {
    /// It expires and holds rows even with no capacity. `why_untried` says what kept a row from a try until its TTL
    /// ended. After an error the transaction is lost.
    pub async fn claim(
        &mut self,
        ids: &[RowId],
        capacity: Capacity,
        commit_time: impl Fn(&RowId) -> CommitTime,
        why_untried: impl Fn(&Row) -> &'static str,
    ) -> Result<ClaimOutcome> {
        let store = self.store.clone();
        let mut outcome = ClaimOutcome::default();
        let (rows, moment) = self.lock(ids).await?;
        outcome.seen = rows.iter().map(|row| row.id.clone()).collect();
        let now = moment.time;

        let mut due = Vec::with_capacity(rows.len());
        let mut due_later =
            |time: Time| outcome.next_due = Some(outcome.next_due.map_or(time, |first| first.min(time)));
        for (row, action) in self.judge(rows, now, commit_time) {
            match action {
                ClaimAction::Send => due.push(row),
                ClaimAction::Settle(mut settlement) => {
                    settlement.explain_expiry(&row, || why_untried(&row));
                    self.change(row.clone(), settlement.change.clone(), now);
                    outcome.settled.push((row, settlement));
                }
                ClaimAction::Leave(due_at) => due_at.into_iter().for_each(&mut due_later),
                ClaimAction::Postpone(due_at) => {
                    due_later(due_at);
                    let change = store.rules.postpone(&row, due_at);
                    self.change(row, change, now);
                }
            }
        }

        let mut runs = self.form_runs(due, capacity, now, &mut outcome).await?;
        if runs.len() > capacity.runs {
            // A probe tells most if its row has not failed before.
            runs.sort_by_key(|run| (run[0].was_tried(), run[0].updated_at));
            runs.truncate(capacity.runs);
        }
        if runs.len() > 1 {
            let alone = runs.extract_if(.., |run| store.rules.must_go_alone(&run[0]));
            outcome.alone = alone.map(|run| run[0].id.clone()).collect();
        }
        store.in_progress.lock().extend(runs.iter().flatten().map(|row| row.id.clone()));
        let claim_run = |run: Vec<Row>| {
            let mut previous = None;
            let claim = |row: Row| {
                let (follows, lease) = (previous.replace(row.id.clone()), store.rules.lease(&row, now));
                Arc::new(Claimed {
                    row,
                    follows,
                    lease,
                    has_lease: false.into(),
                    renewed_until: None.into(),
                    moment,
                    in_progress: store.in_progress.clone(),
                })
            };
            run.into_iter().map(claim).collect()
        };
        outcome.runs = runs.into_iter().map(claim_run).collect();
        Ok(outcome)
    }

    /// Leaves the commit less to do. If the table refuses a result, the commit writes them all after all.
    /// After an error the transaction is lost.
    pub async fn write_ahead(&mut self, results: &[(Arc<Claimed>, Change)]) -> Result<()> {
        let Some((newest, _)) = results.last() else { return Ok(()) };
        let (table, now) = (self.store.table(), newest.now());
        let writes: Vec<_> = results.iter().map(|(claimed, change)| table.write(&claimed.row, change, now)).collect();
        if table.try_writes(&mut self.session, &writes, self.store.history.as_ref()).await?.is_none() {
            self.written.extend(writes.iter().map(|write| write.id.clone()));
        }
        Ok(())
    }

    /// Writes each of these rows' result, or its lease if it has none. A claimed row that is left out stays as it was.
    pub async fn commit(self, rows: &[(&Claimed, Option<&Change>)]) -> Result<Committed> {
        let Self { store, session, locked_keys, changes, written } = self;
        let table = store.table();
        // One time for all makes the statements short.
        let now = rows.iter().map(|(claimed, _)| claimed).max_by_key(|claimed| claimed.claimed_at()).map(|it| it.now());
        let unwritten = rows.iter().filter(|(claimed, _)| !written.contains(&claimed.row.id));
        let writes: Vec<_> = (unwritten.map(|(claimed, result)| match result.zip(now) {
            Some((result, now)) => table.write(&claimed.row, result, now),
            None => table.lease_write(claimed),
        }))
        .chain(changes.values().map(|(row, change, now)| table.write(row, change, *now)))
        .collect();
        let afterwards = if locked_keys.has_locks() { RELEASE_KEYS } else { "" };
        let refused = table.commit(session, &writes, store.history.as_ref(), afterwards).await?;
        for (claimed, result) in rows {
            claimed.has_lease.store(result.is_none() && !refused.contains_key(&claimed.row.id), Relaxed);
        }

        let mut quarantine = store.quarantine.lock();
        let room = MOST_QUARANTINED.saturating_sub(quarantine.len());
        let unchanged = refused.keys().filter(|id| changes.contains_key(id));
        quarantine.extend(unchanged.take(room).map(|id| (id.clone(), Instant::now() + QUARANTINE)));
        let keyed = rows.iter().filter(|(claimed, _)| claimed.row.ordering_key.is_some());
        let written = keyed.map(|(claimed, result)| (&claimed.row.id, result.map_or(Status::Pending, |it| it.status)));
        Ok(Committed { refused, successors: locked_keys.release(&written.collect()) })
    }

    pub(in crate::store) fn change(&mut self, row: Row, change: Change, now: Time) {
        self.changes.insert(row.id.clone(), (row, change, now));
    }

    /// Leaves out the rows that this relay has already decided on. Its own locks do not keep them from this transaction.
    pub(in crate::store) fn judge(
        &self,
        rows: Vec<Row>,
        now: Time,
        commit_time: impl Fn(&RowId) -> CommitTime,
    ) -> Vec<(Row, ClaimAction)> {
        let Store { rules, pool, .. } = &*self.store;
        let (in_grace, in_progress) = (pool.is_in_grace(), self.store.in_progress.lock());
        let mut quarantine = self.store.quarantine.lock();
        quarantine.retain(|_, until| *until > Instant::now());
        let is_free = |row: &Row| {
            !in_progress.contains(&row.id) && !self.changes.contains_key(&row.id) && !quarantine.contains_key(&row.id)
        };
        let with_shift = |row: Row| (commit_time(&row.id).shift(&row, now).filter(|_| rules.guards_zone), row);
        let rows: Vec<_> = rows.into_iter().filter(is_free).map(with_shift).collect();
        let mut zone_guard = self.store.zone_guard.lock();
        zone_guard.observe(rows.iter().filter_map(|(shift, _)| *shift));

        let judge = |(shift, row): (Option<_>, Row)| match rules.judge(
            &row,
            now,
            shift.and_then(|shift| zone_guard.wrong_zone(shift)),
        ) {
            ClaimAction::Send | ClaimAction::Settle(_) if in_grace && row.state == RowState::Leased => {
                (row, ClaimAction::Leave(None))
            }
            action => (row, action),
        };
        rows.into_iter().map(judge).collect()
    }

    /// Rows are locked only by id. Along an index, SKIP LOCKED keeps its lock on the entry of a row that it skips. That
    /// row's holder must change the entry, so two relays would deadlock.
    pub(in crate::store) async fn lock(&mut self, ids: &[RowId]) -> Result<(Vec<Row>, ClockReading)> {
        let (table, last_known_time) = (self.store.table(), self.store.now());
        let (columns, rows) = (table.row_columns(), format!("{} WHERE {}", table.by_id(), table.has_id(ids)));
        let sql = format!("SELECT {columns}, UTC_TIMESTAMP(6) FROM {rows} FOR UPDATE SKIP LOCKED");
        let asked = Instant::now();
        let locked = self.session.rows(&sql).await?;
        let answered = Instant::now();

        let (mut rows, mut time) = (Vec::with_capacity(locked.len()), None);
        for mut cells in locked {
            rows.push(table.read_row(&mut cells, last_known_time)?);
            if time.is_none() {
                time = Some(cells.utc()?);
            }
        }
        Ok((rows, ClockReading { time: time.unwrap_or(last_known_time), asked, answered }))
    }
}
