//! Seeded fault injection: three relays, writers and faults, then a check of all that was recorded.
//! `docs/fault-injection.md` describes it.

mod application;
mod audit;
mod brokers;
mod check;
mod citations;
mod faults;
mod fleet;
mod history;
mod ordered;
mod receiver;
mod rental;
mod run;

use std::time::Duration;

use run::{Plan, Workload};

/// Longer than the 5 s for which a frozen relay keeps its locks, or they could outlast another relay's lease.
const LEASE: Duration = Duration::from_secs(8);
const TIMEOUT: Duration = Duration::from_secs(2);
const DATABASE_TIMEOUT: Duration = Duration::from_secs(3);
/// Just over the lease, so that prompt claims leave `next_retry_at` alone and late ones move it.
const HEAD_START: Duration = Duration::from_secs(9);
const TTL: Duration = Duration::from_secs(600);
const BACKOFF: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(500), Duration::from_secs(1)];

const SHORT: Plan = Plan { rows: 600, faults: 1, rows_per_second: 150, recipients: 100, restarts_per_round: 2 };
const LONG: Plan = Plan { rows: 250_000, faults: 400, rows_per_second: 800, recipients: 3000, restarts_per_round: 1 };

#[tokio::test]
async fn pushes_survive_a_round_of_faults() {
    survives(Workload::Rental, SHORT).await;
}

#[tokio::test]
async fn order_per_key_survives_a_round_of_faults() {
    survives(Workload::Ordered, SHORT).await;
}

#[tokio::test]
#[ignore = "takes minutes; see docs/fault-injection.md"]
async fn long_run_of_pushes() {
    survives(Workload::Rental, scaled(LONG)).await;
}

#[tokio::test]
#[ignore = "takes minutes; see docs/fault-injection.md"]
async fn long_run_of_ordered_webhooks() {
    survives(Workload::Ordered, scaled(Plan { rows: 50_000, rows_per_second: 400, recipients: 900, ..LONG })).await;
}

#[tokio::test]
#[ignore = "takes minutes, and needs Java and Maven; see docs/fault-injection.md"]
async fn long_run_of_kafka() {
    brokers::long_run_of_kafka(percent_of(700_000), percent_of(200)).await;
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn scaled(plan: Plan) -> Plan {
    Plan { rows: percent_of(plan.rows), faults: percent_of(plan.faults), ..plan }
}

fn percent_of(full_size: usize) -> usize {
    full_size * setting("CHAOS_PERCENT", 100) / 100
}

fn seed() -> u64 {
    setting("CHAOS_SEED", 1) as u64
}

async fn survives(workload: Workload, plan: Plan) {
    let seed = seed();
    let history = run::run(workload, plan, seed).await;
    let report = check::check(&history);
    println!("{workload:?} workload, CHAOS_SEED={seed}\n{report}");
    assert!(report.is_clean(), "promises were broken:\n{}", report.evidence(&history));
    println!("no promise was broken");

    // A run in which nothing was delivered would break no promise.
    assert!(report.count("rows committed") >= plan.rows, "the writers were held up");
    assert!(report.count("rows SENT") > report.count("rows committed") / 2, "too few rows were sent");
    assert!(report.count("rows rolled back") > 0, "no row was rolled back");
    assert!(report.count(check::PROMPT) > 0, "no good row came among the poison ones");
    assert!(history.has_a_stale_result, "no relay took over a row from one that was frozen or cut off");
    assert!(report.count(check::LEASED) > 0, "no row was leased");
    if workload == Workload::Ordered {
        assert!(report.count(check::WRITTEN_ONCE) > 0, "no row was answered within the hold");
        assert!(report.count(check::CUT_UNDER_HOLD) > 0, "no cut came under a hold");
        assert!(report.count(check::OVERTAKEN) > 0, "no lower id committed late enough");
    }
}
