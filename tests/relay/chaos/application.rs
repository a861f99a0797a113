//! What both workloads' writers share: connections that come back, pacing, and the record of what was written.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{SubsecRound, TimeDelta, Utc};
use fastrand::Rng;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Result};
use testkit::Database;
use tokio::time::sleep;

use super::TTL;
use super::history::{ApplicationError, Fate, Fault, FaultKind, History, Recipient, RowId, Time, Write};
use super::run::Plan;

pub const WRITERS: usize = 3;
/// Writers wait while this many seconds' worth of rows is pending, so a slow machine gets as many faults a row.
const LONGEST_BACKLOG: usize = 8;
const SLOW: Duration = Duration::from_secs(1);

pub struct Application {
    pub plan: Plan,
    pub committed: Cell<usize>,
    pub pending: Cell<usize>,
    pub is_stopping: Cell<bool>,
    options: OptsBuilder,
    writes: RefCell<BTreeMap<RowId, Write>>,
    errors: RefCell<Vec<ApplicationError>>,
    slow_spells: RefCell<Vec<Fault>>,
}

/// Rows that are inserted and not yet committed.
pub struct Inserted {
    pub ids: Vec<RowId>,
    at: Time,
}

impl Application {
    pub fn new(db: &Database, plan: Plan) -> Self {
        let address = db.server().address();
        let options = OptsBuilder::default()
            .ip_or_hostname(address.ip().to_string())
            .tcp_port(address.port())
            .prefer_socket(false)
            .user(Some("root"))
            .db_name(Some(db.name()))
            .init(vec!["SET time_zone = '+00:00'"]);
        let (committed, pending, is_stopping, writes, errors, slow_spells) = Default::default();
        Self { plan, committed, pending, is_stopping, options, writes, errors, slow_spells }
    }

    /// Repeats `step` on `N` connections until the run stops. After an error it connects again.
    pub async fn repeat<const N: usize>(&self, mut step: impl AsyncFnMut(&mut [Conn; N]) -> Result<()>) {
        while !self.is_stopping.get() {
            let connected_at = Utc::now();
            let session = async {
                let conns = futures_util::future::try_join_all((0..N).map(|_| Conn::new(self.options.clone()))).await?;
                let mut conns = conns.try_into().expect("N connections");
                while !self.is_stopping.get() {
                    step(&mut conns).await?;
                }
                Ok(())
            };
            if let Err(error) = session.await {
                self.errors.borrow_mut().push(ApplicationError { connected_at, at: Utc::now(), error });
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Chooses how many rows a writer's next transaction has, and waits until they are due.
    pub async fn next_batch(&self, rng: &mut Rng) -> usize {
        let rate = self.plan.rows_per_second;
        while self.pending.get() > rate * LONGEST_BACKLOG && !self.is_stopping.get() {
            sleep(Duration::from_millis(50)).await;
        }
        let rows = rng.usize(1..=rate / 15);
        let pause = Duration::from_secs_f64((rows * WRITERS) as f64 / rate as f64);
        self.watch_for_slowness(pause, sleep(pause)).await;
        rows
    }

    /// Until [`finish`](Self::finish) says otherwise, the rows count as rolled back.
    pub fn inserted(&self, first_id: RowId, recipients: impl Iterator<Item = Recipient>, expires_at: Time) -> Inserted {
        let (mut writes, at) = (self.writes.borrow_mut(), Utc::now());
        let record = |(id, recipient)| {
            // A killed server hands out again the ids of transactions that it lost.
            let earlier = writes.insert(id, Write { recipient, inserted_at: at, expires_at, fate: Fate::RolledBack });
            assert!(!matches!(earlier, Some(Write { fate: Fate::Committed(_), .. })), "MySQL lost committed row {id}");
            id
        };
        Inserted { ids: (first_id..).zip(recipients).map(record).collect(), at }
    }

    /// Commits, or one time in eight rolls back.
    pub async fn finish(&self, conn: &mut Conn, rows: Inserted, rng: &mut Rng) -> Result<()> {
        if rng.u8(..8) == 0 {
            return conn.query_drop("ROLLBACK").await;
        }
        self.set_fate(&rows, Fate::Unknown);
        self.watch_for_slowness(Duration::ZERO, conn.query_drop("COMMIT")).await?;
        self.set_fate(&rows, Fate::Committed(Utc::now()));
        self.committed.set(self.committed.get() + rows.ids.len());
        Ok(())
    }

    pub fn hand_over(self, history: &mut History) {
        history.writes = self.writes.into_inner();
        history.application_errors = self.errors.into_inner();
        history.faults.extend(self.slow_spells.into_inner());
    }

    fn set_fate(&self, rows: &Inserted, fate: Fate) {
        let mut writes = self.writes.borrow_mut();
        for id in &rows.ids {
            if let Some(write) = writes.get_mut(id).filter(|write| write.inserted_at == rows.at) {
                write.fate = fate;
            }
        }
    }

    async fn watch_for_slowness<T>(&self, expected: Duration, work: impl Future<Output = T>) -> T {
        let from = Utc::now() + expected;
        let result = work.await;
        let until = Utc::now();
        if until > from + SLOW {
            self.slow_spells.borrow_mut().push(Fault { kind: FaultKind::SlowMachine, slot: None, from, until });
        }
        result
    }
}

/// One transaction in twenty has rows whose TTL has just ended, or is about to.
pub fn choose_expiry(rng: &mut Rng) -> Time {
    let now = Utc::now().trunc_subsecs(6);
    if rng.u8(..20) == 0 { now + TimeDelta::milliseconds(rng.i64(-3000..4000)) } else { now + TTL }
}
