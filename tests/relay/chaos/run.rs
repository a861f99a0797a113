//! One run: set up, write under faults, let the relays finish in peace, and gather the history.

use std::any::Any;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{Database, Mysql, PATIENCE, RelayCommand, RentalDb, eventually, rental_config};
use tokio::time::sleep;

use super::application::Application;
use super::audit::{self, Outbox};
use super::faults::Injector;
use super::fleet::{SLOTS, Station};
use super::history::{History, Slot};
use super::receiver::{Receiver, Weather};
use super::{ordered, rental};
use crate::support;

const COUNT_INTERVAL: Duration = Duration::from_millis(250);
/// Committed before the first round, while all three relays race for every row and no fault excuses anything.
const ROWS_BEFORE_FAULTS: usize = 400;
const CUTS_UNDER_A_HOLD: usize = 3;
const MOST_ROUNDS_FOR_A_STALE_RESULT: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Workload {
    /// The rental tables, to FCM, which gets no hold.
    Rental,
    /// The relay's own table with ordering keys, to a webhook, under the default hold.
    Ordered,
}

/// Rounds of faults go on until there have been at least `rows` and `faults`, and a stale result.
#[derive(Clone, Copy)]
pub struct Plan {
    pub rows: usize,
    pub faults: usize,
    pub rows_per_second: usize,
    /// Members, or ordering keys.
    pub recipients: usize,
    pub restarts_per_round: usize,
}

pub async fn run(workload: Workload, plan: Plan, seed: u64) -> History {
    let (started, mut rng) = (Instant::now(), Rng::with_seed(seed));
    // Commits reach the operating system before they return, which is enough to survive kill -9.
    // The doublewrite buffer mends a page that the kill tore.
    let server = Mysql::dedicated().flag("--innodb-doublewrite=ON").start().await;
    let mut history = History { server: server.version().to_owned(), ..History::default() };
    match workload {
        Workload::Rental => {
            let db = RentalDb::on(&server).await;
            audit::watch_tokens(&db).await;
            let stage = Stage::new(&db, rental::OUTBOX, plan, rng.fork(), fcm_relay).await;
            let mut writers_rng = rng.fork();
            let deleted = stage.play(workload, rental::write(&db, &stage.application, &mut writers_rng), rng).await;
            let db = stage.finish(&mut history).await;
            history.deleted_members = deleted;
            history.token_changes = audit::read_tokens(&db).await;
        }
        Workload::Ordered => {
            let db = Database::on(&server).await;
            let (command, _fake) = webhook_relay(&Receiver::new(rng.fork()), 0);
            command.database(&db).output(&["migrate"]).await.expect_success();
            let stage = Stage::new(&db, ordered::OUTBOX, plan, rng.fork(), webhook_relay).await;
            stage.play(workload, ordered::write(&stage.application, &mut rng.fork()), rng).await;
            stage.finish(&mut history).await;
        }
    }
    history.duration = started.elapsed();
    history
}

/// A relay's command, and the fake that it points at.
type Wiring = (RelayCommand, Box<dyn Any>);

fn fcm_relay(receiver: &Receiver, slot: Slot) -> Wiring {
    let fcm = receiver.fcm(slot);
    (support::relay().config(rental_config()).fcm(&fcm), Box::new(fcm))
}

fn webhook_relay(receiver: &Receiver, slot: Slot) -> Wiring {
    let webhook = receiver.webhook(slot);
    let command = support::relay()
        .config(rental_config().with_file_name("webhook.toml"))
        .without_fcm()
        .set("webhooks.default.url", webhook.url())
        .set("webhooks.default.secrets", r#"["whsec_ZmF1bHQgaW5qZWN0aW9uIHRlc3Qgc2VjcmV0"]"#);
    (command, Box::new(webhook))
}

struct Stage {
    db: Database,
    outbox: Outbox,
    application: Application,
    injector: Injector,
}

impl Stage {
    async fn new(db: &Database, outbox: Outbox, plan: Plan, rng: Rng, wire: fn(&Receiver, Slot) -> Wiring) -> Self {
        audit::watch_outbox(db, outbox).await;
        let receiver = Receiver::new(rng);
        let start = |slot| {
            let (command, fake) = wire(&receiver, slot);
            Station::start(db, slot, command, fake)
        };
        let stations = join_all((0..SLOTS).map(start)).await;
        let (faults, has_made_a_stale_result) = Default::default();
        let injector = Injector { server: db.server().clone(), stations, receiver, faults, has_made_a_stale_result };
        Self { db: db.clone(), outbox, application: Application::new(db, plan), injector }
    }

    async fn play<T>(&self, workload: Workload, writers: impl Future<Output = T>, mut rng: Rng) -> T {
        let (application, injector) = (&self.application, &self.injector);
        let (plan, began) = (application.plan, Instant::now());
        let faults = async {
            eventually("the first rows are written", async || application.committed.get() >= ROWS_BEFORE_FAULTS).await;
            injector.poison().await;
            if workload == Workload::Ordered {
                self.cut_under_holds().await;
            }
            let (mut round, mut last_progress) = (0, (0, Instant::now()));
            while round == 0
                || injector.faults.borrow().len() < plan.faults
                || application.committed.get() < plan.rows
                || (!injector.has_made_a_stale_result.get() && round < MOST_ROUNDS_FOR_A_STALE_RESULT)
            {
                injector.round(round, plan.restarts_per_round, &mut rng).await;
                round += 1;
                let (committed, pending) = (application.committed.get(), application.pending.get());
                println!(
                    "round {round}, {} s: {committed} rows committed, {pending} pending",
                    began.elapsed().as_secs()
                );
                if committed > last_progress.0 {
                    last_progress = (committed, Instant::now());
                } else if last_progress.1.elapsed() > PATIENCE {
                    break;
                }
            }
            injector.receiver.set_weather(Weather::Calm);
            application.is_stopping.set(true);
        };
        let count_pending = application.repeat(async |[conn]| {
            application.pending.set(conn.query_first(self.pending_query()).await?.unwrap_or_default());
            sleep(COUNT_INTERVAL).await;
            Ok(())
        });
        tokio::join!(writers, faults, count_pending).0
    }

    /// On a busy machine a cut may come after the hold's end. That one does not count.
    async fn cut_under_holds(&self) {
        let (mut slot, mut hits) = (0, 0);
        eventually("enough cuts have come under a hold", async || {
            slot = (slot + 1) % SLOTS;
            if let Some(row) = self.injector.cut_under_hold(slot).await {
                hits += usize::from(audit::ended_with_no_lease(&self.db, row, slot).await);
            }
            hits == CUTS_UNDER_A_HOLD
        })
        .await;
    }

    /// Returns the database with connections that are newer than the last restart.
    async fn finish(self, history: &mut History) -> Database {
        let db = self.db.replicated_on(self.db.server());
        // Rows that are still pending when progress has ended are the checker's to report.
        let (mut fewest, mut since) = (u64::MAX, Instant::now());
        while fewest > 0 && since.elapsed() < PATIENCE {
            sleep(COUNT_INTERVAL).await;
            let pending = db.value(&self.pending_query()).await;
            if pending < fewest {
                (fewest, since) = (pending, Instant::now());
            }
        }
        for station in self.injector.stations {
            station.finish(history).await;
        }
        history.requests = self.injector.receiver.take_requests();
        history.has_a_stale_result = self.injector.has_made_a_stale_result.get();
        history.faults = self.injector.faults.into_inner();
        self.application.hand_over(history);
        audit::read_outbox(&db, self.outbox, history).await;
        db
    }

    fn pending_query(&self) -> String {
        format!("SELECT COUNT(*) FROM {} WHERE {} = 'PENDING'", self.outbox.table, self.outbox.status)
    }
}
