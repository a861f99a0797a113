//! Real brokers are killed, frozen and restarted while two relays send to them. The brokers' own logs are the evidence.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::future::join_all;
use testkit::{Kafka, RabbitMq, RelayCommand, Signal, eventually};

use super::{LEASE, setting};
use crate::outbox::Outbox;

const TIMEOUT: Duration = Duration::from_secs(4);
const KEYS: usize = 20;
/// Half of each commit's rows have the hot key.
const ROWS_A_COMMIT: usize = 20;
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// So many rows must be sent between two faults.
const PROGRESS: usize = 200;

struct Load {
    outbox: Outbox,
    written: Cell<usize>,
}

impl Load {
    async fn new() -> Self {
        Self { outbox: Outbox::new().await, written: Cell::new(0) }
    }

    /// Writes rows until `faults` has returned, and waits until all are sent. A row's payload is its key and its number.
    async fn during(&self, command: RelayCommand, faults: impl Future<Output = ()>) {
        let command =
            command.set("dispatch.timeout", format!("{TIMEOUT:?}")).set("dispatch.lease", format!("{LEASE:?}"));
        let command = command.set("retry.backoff", "[]").set("retry.slow_lane", "500ms");
        let _relays = join_all([command.start(), command.start()]).await;
        let is_over = Cell::new(false);
        let write = async {
            let mut ticks = tokio::time::interval(COMMIT_INTERVAL);
            while !is_over.get() {
                ticks.tick().await;
                let first = self.written.replace(self.written.get() + ROWS_A_COMMIT);
                let key = format!("IF(n % 2, 0, (n + {first}) DIV 6 % {KEYS})");
                let values = format!("CONCAT({key}, ' ', n + {first}), {key}, 'chaos'");
                self.outbox.insert_many(ROWS_A_COMMIT, "payload, ordering_key, kind", &values).await;
            }
        };
        tokio::join!(write, async {
            self.progress().await;
            faults.await;
            is_over.set(true);
        });
        self.outbox.wait_for_count("status = 'SENT'", self.written.get()).await;
    }

    async fn progress(&self) {
        let goal = self.outbox.count("status = 'SENT'").await + PROGRESS;
        eventually("rows are being sent", async || self.outbox.count("status = 'SENT'").await >= goal).await;
    }

    async fn some_row_fails(&self) {
        let failed = "status = 'PENDING' AND last_error RLIKE '^(TRANSPORT|TIMEOUT|UNAVAILABLE)'";
        eventually("a send has failed", async || self.outbox.count(failed).await > 0).await;
    }

    /// Every row is there, and each key's first copies are in order.
    fn check(&self, payloads: impl Iterator<Item = String>) {
        let (mut seen, mut newest, mut repeats) = (HashSet::new(), HashMap::new(), 0);
        for payload in payloads {
            let (key, number) =
                payload.split_once(' ').map(|(key, n)| (key.to_owned(), n.parse::<usize>().unwrap())).unwrap();
            if !seen.insert(number) {
                repeats += 1;
            } else if let Some(before) = newest.insert(key, number) {
                assert!(before < number, "row {number} first came after row {before} of its key");
            }
        }
        println!("{} rows, {repeats} repeats", self.written.get());
        assert_eq!(seen.len(), self.written.get(), "rows are SENT that the broker does not have");
    }
}

#[tokio::test]
#[ignore = "needs Java and Maven; see .ci/run"]
async fn kafka_loses_no_row_and_no_order_when_its_brokers_fail() {
    let (kafka, load) = (Kafka::start(3).await, Load::new().await);
    kafka.create_topic("outbox", 6, &[("min.insync.replicas", "2")]).await;
    let mut nodes: Vec<_> = kafka.nodes.iter().collect();
    let mut random = fastrand::Rng::with_seed(setting("CHAOS_SEED", 1) as u64);

    let faults = async {
        for _ in 0..setting("CHAOS_ROUNDS", 1) {
            random.shuffle(&mut nodes);
            nodes[0].kill();
            load.progress().await;
            // With two of the three gone, nothing is acknowledged, and the relays' timeouts come.
            nodes[1].kill();
            load.some_row_fails().await;
            join_all([nodes[0].start(), nodes[1].start()]).await;
            load.progress().await;
            // A leader that hangs keeps its connections open.
            nodes[2].signal(Signal::SIGSTOP);
            load.some_row_fails().await;
            nodes[2].signal(Signal::SIGCONT);
            load.progress().await;
        }
    };
    load.during(load.outbox.relay_to_kafka(&kafka.brokers()), faults).await;

    load.check(kafka.records("outbox").into_iter().filter_map(|record| record.value));
}

#[tokio::test]
#[ignore = "needs RabbitMQ; see .ci/run"]
async fn rabbitmq_loses_no_row_and_no_order_when_it_is_killed() {
    let (rabbit, load) = (RabbitMq::start().await, Load::new().await);
    rabbit.declare("chaos").await;

    let faults = async {
        for _ in 0..2 * setting("CHAOS_ROUNDS", 1) {
            rabbit.kill();
            load.some_row_fails().await;
            rabbit.restart().await;
            load.progress().await;
        }
    };
    load.during(load.outbox.relay_to_rabbitmq(&rabbit.url()), faults).await;

    load.check(rabbit.take("chaos").await.into_iter().map(|message| String::from_utf8(message.data).unwrap()));
}
