//! The workloads, and the figures taken from them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use testkit::PATIENCE;
use tokio::time::{sleep, sleep_until};

use super::{Ids, Shape, Stage, Uncommitted, outbox::execute};
use crate::{
    figures::{Figures, Metric, p50_and_p99},
    usage::{cpu_time, jit_time, peak_megabytes},
};

/// 200 commits a second.
const COMMIT_INTERVAL: Duration = Duration::from_millis(5);
const BACKLOG_TRANSACTIONS: u64 = 20;
const WARM_UP_DRAINS: u64 = 3;
const WARM_UP_ROWS_PER_COMMIT: u64 = 50;
const LOOK_INTERVAL: Duration = Duration::from_millis(3);
/// Between looks that run throughout a drain, and so are charged to MySQL.
const QUERY_INTERVAL: Duration = Duration::from_millis(20);
/// A relay runs more queries just after its start than when it is idle.
const TIME_TO_GO_IDLE: Duration = Duration::from_secs(3);
/// How many rows a look at the table reads.
const WATCHED_ROWS: usize = 10;

/// Single-row transactions, as their writer saw them.
pub struct Commits {
    commit_sent: HashMap<u64, Instant>,
    pub figures: Figures,
}

/// The counters at one moment.
struct Reading {
    at: Instant,
    own_cpu: Duration,
    jit_cpu: Duration,
    mysql_cpu: Duration,
    receiver_cpu: Duration,
}

impl Stage {
    /// From sending each COMMIT to its row's arrival, at 200 commits a second.
    pub async fn latency(&self, commits: u64, shape: Shape) -> Figures {
        self.wait_until_quiet().await;
        self.delays(self.commit_steadily(commits, shape).await).await
    }

    /// The same, while each writer makes its commits without a pause.
    pub async fn latency_flat_out(&self, writers: usize, commits: u64) -> Figures {
        self.wait_until_quiet().await;
        let started = Instant::now();
        let each = join_all((0..writers).map(|_| self.commit_singly(commits, Duration::ZERO, Shape::default()))).await;
        let commit_sent: HashMap<_, _> = each.into_iter().flat_map(|commits| commits.commit_sent).collect();
        let figures = [(Metric::CommitsPerSecond, commit_sent.len() as f64 / started.elapsed().as_secs_f64())].into();
        self.delays(Commits { commit_sent, figures }).await
    }

    async fn delays(&self, Commits { commit_sent, mut figures }: Commits) -> Figures {
        self.expect(commit_sent.keys().copied()).await;
        let ledger = self.receiver.ledger();
        let delays = ledger.accepted.iter().filter_map(|arrival| Some(arrival.at - *commit_sent.get(&arrival.id)?));
        figures.extend(p50_and_p99(delays, Metric::LatencyP50Ms, Metric::LatencyP99Ms));
        figures
    }

    pub async fn commit_steadily(&self, commits: u64, shape: Shape) -> Commits {
        self.commit_singly(commits, COMMIT_INTERVAL, shape).await
    }

    async fn commit_singly(&self, commits: u64, interval: Duration, shape: Shape) -> Commits {
        let mut conn = self.outbox.db.conn().await;
        // Even gaps would fall in step with the replies, and so with the sender's own commits.
        let mut jitter = fastrand::Rng::with_seed(1);
        let (mut commit_sent, mut durations) = (HashMap::new(), Vec::new());
        let started = Instant::now();
        let mut due = started;
        for _ in 0..commits {
            due += interval.mul_f64(0.5 + jitter.f64());
            sleep_until(due.into()).await;
            let begun = Instant::now();
            let ids = self.outbox.begin_with(&mut conn, 1, shape).await;
            commit_sent.insert(ids.start, Instant::now());
            execute(&mut conn, "COMMIT").await;
            durations.push(begun.elapsed());
        }
        let mut figures = p50_and_p99(durations, Metric::TransactionP50Ms, Metric::TransactionP99Ms);
        figures.insert(Metric::CommitsPerSecond, commits as f64 / started.elapsed().as_secs_f64());
        Commits { commit_sent, figures }
    }

    /// For a JIT's sake: several backlogs, since it has to see one begin and end, and then small batches without pauses.
    pub async fn warm_up(&self, rows: u64, with_commits: bool) {
        for _ in 0..WARM_UP_DRAINS {
            self.warm_up_with_backlog(rows.div_ceil(WARM_UP_DRAINS)).await;
        }
        if with_commits {
            let commits = rows.div_ceil(WARM_UP_ROWS_PER_COMMIT);
            self.expect(self.commit_singly(commits, Duration::ZERO, Shape::default()).await.ids()).await;
        }
    }

    /// A drain that is not measured, and so waits for no quiet.
    pub async fn warm_up_with_backlog(&self, rows: u64) {
        let backlog = self.prepare_backlog(rows, Shape::default()).await;
        self.expect(backlog.commit().await).await;
    }

    pub async fn drain(&self, rows: u64, shape: Shape) -> Figures {
        self.commit_and_drain(self.prepare_backlog(rows, shape).await).await
    }

    /// Also checks that each row came after the reply to the one before it in its key.
    pub async fn drain_in_order(&self, rows: u64, keys: u64) -> Figures {
        let earlier = self.receiver.ledger().accepted.len();
        let figures = self.drain(rows, Shape::with_keys(keys)).await;
        let (reply_time, mut latest) = (self.receiver.reply_time(), HashMap::new());
        for arrival in &self.receiver.ledger().accepted[earlier..] {
            if let Some(previous) = latest.insert(arrival.id % keys, *arrival) {
                assert!(previous.id < arrival.id, "row {} overtook row {}", previous.id, arrival.id);
                let (first, second) = (previous.id, arrival.id);
                assert!(arrival.at - previous.at >= reply_time, "rows {first} and {second} were in flight together");
            }
        }
        figures
    }

    /// Open transactions let a backlog appear at once before a running sender, with the cost of writing it left out.
    pub async fn prepare_backlog(&self, rows: u64, shape: Shape) -> Uncommitted {
        self.outbox.write_uncommitted(rows, BACKLOG_TRANSACTIONS, shape).await
    }

    /// From the first COMMIT until every row is SENT.
    pub async fn commit_and_drain(&self, backlog: Uncommitted) -> Figures {
        self.wait_until_quiet().await;
        let before = self.read();
        self.drained(backlog.commit().await, before).await
    }

    /// From a relay's launch until every row of a backlog that was waiting for it is SENT.
    pub async fn start_relay_and_drain(&mut self, backlog: Ids) -> Figures {
        let before = self.launch_relay().await;
        self.drained(backlog, before).await
    }

    /// The same, until no row is PENDING. The caller checks how the rows ended.
    pub async fn start_relay_and_end(&mut self, backlog: Ids) -> Figures {
        let before = self.launch_relay().await;
        // Each look goes on from where the last one stopped, so that all together read the table once.
        let (mut first, mut last_progress) = (backlog.start, Instant::now());
        while let Some(pending) = self.outbox.first_pending_from(first).await {
            if pending > first {
                (first, last_progress) = (pending, Instant::now());
            }
            self.look_again(last_progress, "or fewer rows to end", (backlog.end - first) as usize).await;
            sleep(QUERY_INTERVAL).await;
        }
        self.drain_figures(&backlog, &before, &self.read())
    }

    /// Returns the reading from just before the launch.
    async fn launch_relay(&mut self) -> Reading {
        self.wait_until_quiet().await;
        let before = self.read();
        self.add_sender(self.command.spawn(&["run"]));
        before
    }

    async fn drained(&self, ids: Ids, before: Reading) -> Figures {
        let after = self.wait_until_sent(ids.clone().collect()).await;
        self.drain_figures(&ids, &before, &after)
    }

    fn drain_figures(&self, ids: &Ids, before: &Reading, after: &Reading) -> Figures {
        let rows = (ids.end - ids.start) as f64;
        let seconds = (after.at - before.at).as_secs_f64();
        let per_row = |cpu: fn(&Reading) -> Duration| cpu(after).saturating_sub(cpu(before)).as_secs_f64() * 1e6 / rows;
        let mut figures = self.peak_memory();
        figures.extend([
            (Metric::RowsPerSecond, rows / seconds),
            (Metric::DrainSeconds, seconds),
            (Metric::OwnCpuUsPerRow, per_row(|reading| reading.own_cpu)),
            (Metric::MysqlCpuUsPerRow, per_row(|reading| reading.mysql_cpu)),
            (Metric::ReceiverCpuUsPerRow, per_row(|reading| reading.receiver_cpu)),
        ]);
        if !after.jit_cpu.is_zero() {
            figures.insert(Metric::JitCpuUsPerRow, per_row(|reading| reading.jit_cpu));
        }
        figures
    }

    /// Of all senders together.
    pub fn peak_memory(&self) -> Figures {
        [(Metric::PeakMemoryMb, self.sender_pids().map(peak_megabytes).sum())].into()
    }

    pub async fn idle(&self, time: Duration) -> Figures {
        let questions = async || self.outbox.db.value::<(String, u64)>("SHOW GLOBAL STATUS LIKE 'Questions'").await.1;
        sleep(TIME_TO_GO_IDLE).await;
        self.wait_until_quiet().await;
        let (questions_before, before) = (questions().await, self.read());
        sleep(time).await;
        let after = self.read();
        // The second look counts itself.
        let queries = questions().await - questions_before - 1;
        let elapsed = after.at - before.at;
        Figures::from([
            (Metric::IdleOwnCpuPercent, (after.own_cpu - before.own_cpu).div_duration_f64(elapsed) * 100.0),
            (Metric::IdleMysqlCpuPercent, (after.mysql_cpu - before.mysql_cpu).div_duration_f64(elapsed) * 100.0),
            (Metric::IdleQueriesPerSecond, queries as f64 / elapsed.as_secs_f64()),
        ])
    }

    /// Notes that these rows must arrive, and waits until they have and are SENT.
    pub async fn expect(&self, ids: impl IntoIterator<Item = u64>) {
        self.wait_until_sent(ids.into_iter().collect()).await;
    }

    /// Leaves MySQL alone until every row has arrived, and then watches only a few of the last.
    /// Returns the reading from just before the one look that confirmed all the rows.
    async fn wait_until_sent(&self, ids: Vec<u64>) -> Reading {
        self.expected.borrow_mut().extend(&ids);
        let expected = self.expected.borrow().len();
        let accepted = || self.receiver.ledger().accepted.len();
        let mut progress = (accepted(), Instant::now());
        while progress.0 < expected {
            self.look_again(progress.1, "rows to arrive", expected - progress.0).await;
            if accepted() > progress.0 {
                progress = (accepted(), Instant::now());
            }
        }

        let mut watched: Vec<u64> =
            self.receiver.ledger().accepted.iter().rev().take(WATCHED_ROWS).map(|arrival| arrival.id).collect();
        loop {
            while let unsent @ 1.. = self.outbox.unsent_among(&watched).await.len() {
                self.look_again(progress.1, "or more rows to be SENT", unsent).await;
            }
            let reading = self.read();
            watched = self.outbox.unsent_among(&ids).await;
            if watched.is_empty() {
                return reading;
            }
            watched.drain(..watched.len().saturating_sub(WATCHED_ROWS));
        }
    }

    async fn look_again(&self, last_progress: Instant, awaited: &str, count: usize) {
        for sender in &self.senders {
            assert_eq!(sender.exit_status(), None, "a sender ended, with {count} {awaited}");
        }
        assert!(last_progress.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain for {count} {awaited}");
        sleep(LOOK_INTERVAL).await;
    }

    /// Gives MySQL's background work and a JIT a few seconds to end, so that they are not charged to what follows.
    async fn wait_until_quiet(&self) {
        const WINDOW: Duration = Duration::from_millis(100);
        let busy_time = || {
            let reading = self.read();
            reading.mysql_cpu + reading.jit_cpu
        };
        for _ in 0..30 {
            let before = busy_time();
            sleep(WINDOW).await;
            if busy_time().saturating_sub(before) < WINDOW / 5 {
                return;
            }
        }
    }

    fn read(&self) -> Reading {
        Reading {
            at: Instant::now(),
            own_cpu: self.sender_pids().map(cpu_time).sum(),
            jit_cpu: self.sender_pids().map(jit_time).sum(),
            mysql_cpu: cpu_time(self.outbox.db.server().pid()),
            receiver_cpu: cpu_time(std::process::id()),
        }
    }
}

impl Commits {
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.commit_sent.keys().copied()
    }
}
