//! Injects faults in rounds. In a round, each relay, MySQL and the destination go through theirs side by side.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::{Duration, Instant};

use chrono::Utc;
use fastrand::Rng;
use futures_util::future::join_all;
use testkit::{Mysql, Signal, eventually};
use tokio::time::{sleep, timeout};

use super::LEASE;
use super::fleet::{SLOTS, Station};
use super::history::FaultKind::{self, *};
use super::history::{Answer, Fault, RowId, Slot, Time};
use super::receiver::{Receiver, Weather};

const BRIEF_FAULTS: [FaultKind; 11] =
    [Kill, Kill, Kill, Freeze, Freeze, Cut, CutInMidReply, CutUnderHold, Refuse, StallOpenConnections, Stall];
/// A fault that is to outlast the lease ends once another relay has sent the row, or after this long. The
/// others leave a lapsed lease alone for 6 s after they reconnect, so that may take until after their own faults.
const LONGEST_FAULT: Duration = Duration::from_secs(35);
const POISON: Duration = Duration::from_secs(10);

pub struct Injector {
    pub server: Mysql,
    pub stations: Vec<Station>,
    pub receiver: Receiver,
    pub faults: RefCell<Vec<Fault>>,
    /// Whether a relay has come back with the result for a row that another had sent meanwhile.
    pub has_made_a_stale_result: Cell<bool>,
}

impl Injector {
    pub async fn round(&self, number: usize, restarts: usize, rng: &mut Rng) {
        let mut brief = BRIEF_FAULTS;
        rng.shuffle(&mut brief);
        let long = if number % 3 == 2 { StallPastLease } else { FreezePastLease };
        let (first, second) = brief.split_at(brief.len() / 2);
        let mut lanes: [&[FaultKind]; SLOTS] = [&[long], first, second];
        rng.shuffle(&mut lanes);

        let relays =
            self.stations.iter().zip(lanes).map(|(station, kinds)| self.harm_relay(station, kinds, rng.fork()));
        let relays = join_all(relays);
        let mysql = self.restart_mysql(number * restarts..(number + 1) * restarts, rng.fork());
        tokio::join!(relays, mysql, self.take_destination_down(rng.fork()));
    }

    async fn harm_relay(&self, station: &Station, kinds: &[FaultKind], mut rng: Rng) {
        let (slot, proxy) = (station.slot, &station.proxy);
        for &kind in kinds {
            sleep(millis(&mut rng, 100..700)).await;
            let is_long = matches!(kind, FreezePastLease | StallPastLease);
            // Half of the brief faults come at any moment, and the rest while a reply is on its way.
            let patience = if is_long { 20_000 } else { 1000 * u64::from(rng.bool() || kind == CutUnderHold) };
            let mut rows = Vec::from_iter(self.aim_at(slot, patience).await);
            // One row alone might expire or be deleted before another relay gets to it.
            for _ in 0..if is_long { 8 } else { 0 } {
                rows.extend(self.aim_at(slot, 20).await);
            }
            match kind {
                Kill => station.relay().signal(Signal::SIGKILL),
                Freeze | FreezePastLease => station.relay().freeze(),
                Cut | CutUnderHold => proxy.cut_all(),
                CutInMidReply => proxy.cut_after(rng.usize(1..2000)),
                Refuse => proxy.refuse(),
                StallOpenConnections => proxy.stall_existing(),
                Stall | StallPastLease => proxy.stall_all(),
                MysqlRestart | MysqlKill | Outage | Flapping | Poison | SlowMachine => {
                    unreachable!("{kind:?} is not one relay's fault")
                }
            }
            let from = Utc::now();
            match kind {
                Cut | CutUnderHold => {}
                CutInMidReply => eventually("the cut has come", async || !proxy.cut_is_pending()).await,
                Kill => sleep(millis(&mut rng, 50..500)).await,
                _ if is_long => self.outlast_lease(slot, &rows).await,
                _ => sleep(millis(&mut rng, 200..3000)).await,
            }
            match kind {
                Kill => station.start_again(),
                Freeze | FreezePastLease => station.relay().thaw(),
                _ => proxy.resume(),
            }
            self.record(kind, Some(slot), from);
        }
    }

    /// Returns the row whose request was out.
    pub async fn cut_under_hold(&self, slot: Slot) -> Option<RowId> {
        let row = self.aim_at(slot, 1000).await?;
        self.stations[slot].proxy.cut_all();
        self.record(CutUnderHold, Some(slot), Utc::now());
        Some(row)
    }

    async fn aim_at(&self, slot: Slot, patience_in_millis: u64) -> Option<RowId> {
        timeout(Duration::from_millis(patience_in_millis), self.receiver.aim_at(slot)).await.ok()?.ok()
    }

    async fn outlast_lease(&self, slot: Slot, rows: &[RowId]) {
        let began = Instant::now();
        sleep(LEASE + Duration::from_secs(1)).await;
        while !rows.iter().any(|row| self.receiver.is_taken_over(*row, slot)) {
            if rows.is_empty() || began.elapsed() > LONGEST_FAULT {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
        self.has_made_a_stale_result.set(true);
    }

    async fn restart_mysql(&self, numbers: Range<usize>, mut rng: Rng) {
        for number in numbers {
            sleep(millis(&mut rng, 1500..4000)).await;
            let (kind, from) = ([MysqlKill, MysqlRestart][number % 2], Utc::now());
            if kind == MysqlKill {
                self.server.kill().await;
            }
            self.server.restart().await;
            self.record(kind, None, from);
        }
    }

    async fn take_destination_down(&self, mut rng: Rng) {
        sleep(millis(&mut rng, 1000..5000)).await;
        let outage = Weather::Outage(if rng.bool() { Answer::Unavailable } else { Answer::Dropped });
        self.spell_of(Outage, outage, millis(&mut rng, 500..2500)).await;
        sleep(millis(&mut rng, 1000..3000)).await;
        self.spell_of(Flapping, Weather::Flapping(Utc::now()), millis(&mut rng, 3000..6000)).await;
    }

    /// It comes with no other fault, which would excuse the rows that it must not hold up.
    pub async fn poison(&self) {
        self.spell_of(Poison, Weather::Poison, POISON).await;
    }

    async fn spell_of(&self, kind: FaultKind, weather: Weather, length: Duration) {
        let from = Utc::now();
        self.receiver.set_weather(weather);
        sleep(length).await;
        self.receiver.set_weather(Weather::Flaky);
        self.record(kind, None, from);
    }

    fn record(&self, kind: FaultKind, slot: Option<Slot>, from: Time) {
        self.faults.borrow_mut().push(Fault { kind, slot, from, until: Utc::now() });
    }
}

fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}
