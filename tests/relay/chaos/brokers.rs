//! Real brokers are killed, frozen and restarted while two relays send to them. The brokers' own logs are the evidence.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::future::join_all;
use testkit::{Kafka, Proxy, RabbitMq, Relay, RelayCommand, Signal, eventually};
use tokio::time::sleep;

use super::{LEASE, seed};
use crate::outbox::Outbox;

const TIMEOUT: Duration = Duration::from_secs(4);
const KEYS: usize = 20;
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// So many rows must be sent between two faults.
const PROGRESS: usize = 200;
/// In the long run. While the brokers fail, few rows go.
const ROWS_BETWEEN_ROUNDS: usize = 60_000;
/// The writer waits while so many commits are unsent.
const LONGEST_BACKLOG: usize = 100;
/// Counting a backlog costs MySQL more than a commit.
const COMMITS_A_COUNT: usize = 10;

struct Load {
    outbox: Outbox,
    /// Half of them have the hot key.
    rows_a_commit: usize,
    written: Cell<usize>,
    faults: Cell<usize>,
}

/// A relay, and its way to MySQL.
struct Sender {
    proxy: Proxy,
    command: RelayCommand,
    relay: RefCell<Relay>,
}

impl Load {
    async fn new(rows_a_commit: usize) -> Self {
        Self { outbox: Outbox::new().await, rows_a_commit, written: Cell::new(0), faults: Cell::new(0) }
    }

    /// Writes rows until `faults` has returned, and waits until all are sent. A row's payload is its key and its number.
    async fn during(&self, command: RelayCommand, faults: impl AsyncFnOnce(&[Sender])) {
        let senders = join_all([0; 2].map(|_| self.start_sender(command.clone()))).await;
        let is_over = Cell::new(false);
        let write = async {
            while !is_over.get() {
                let has_room = self.pending().await < self.rows_a_commit * LONGEST_BACKLOG;
                for _ in 0..COMMITS_A_COUNT {
                    sleep(COMMIT_INTERVAL).await;
                    if has_room {
                        self.commit().await;
                    }
                }
            }
        };
        tokio::join!(write, async {
            self.progress().await;
            faults(&senders).await;
            is_over.set(true);
        });
        self.outbox.wait_for_count("status = 'SENT'", self.written.get()).await;
        assert!(senders.iter().all(|it| it.relay.borrow().exit_status().is_none()), "a relay exited by itself");
    }

    async fn start_sender(&self, command: RelayCommand) -> Sender {
        let proxy = Proxy::to(self.outbox.db.server().address());
        let command = command
            .set("database.url", self.outbox.db.url_via(proxy.address()))
            .set("dispatch.timeout", format!("{TIMEOUT:?}"))
            .set("dispatch.lease", format!("{LEASE:?}"))
            .set("retry.backoff", "[]")
            .set("retry.slow_lane", "500ms");
        Sender { relay: RefCell::new(command.start().await), proxy, command }
    }

    async fn commit(&self) {
        let first = self.written.get();
        let key = format!("IF(n % 2, 0, (n + {first}) DIV 6 % {KEYS})");
        let values = format!("CONCAT({key}, ' ', n + {first}), {key}, 'chaos'");
        self.outbox.insert_many(self.rows_a_commit, "payload, ordering_key, kind", &values).await;
        self.written.set(first + self.rows_a_commit);
    }

    async fn pending(&self) -> usize {
        self.outbox.count("status = 'PENDING'").await
    }

    async fn progress(&self) {
        let ended = async || self.written.get().saturating_sub(self.pending().await);
        let goal = ended().await + PROGRESS;
        eventually("rows are being sent", async || ended().await >= goal).await;
    }

    async fn some_row_fails(&self) {
        let now: String = self.outbox.db.value("SELECT CAST(NOW(6) AS CHAR)").await;
        let failed = format!(
            "status = 'PENDING' AND last_error RLIKE '^(TRANSPORT|TIMEOUT|UNAVAILABLE)' AND updated_at > '{now}'"
        );
        eventually("a send has failed", async || self.outbox.count(&failed).await > 0).await;
    }

    fn count_faults(&self, count: usize) {
        self.faults.set(self.faults.get() + count);
    }

    async fn harm_brokers(&self, kafka: &Kafka, rng: &mut Rng) {
        let mut nodes: Vec<_> = kafka.nodes.iter().collect();
        rng.shuffle(&mut nodes);
        nodes[0].kill();
        self.progress().await;
        // With two of the three gone, nothing is acknowledged, and the relays' timeouts come.
        nodes[1].kill();
        self.some_row_fails().await;
        join_all([nodes[0].start(), nodes[1].start()]).await;
        self.progress().await;
        // A leader that hangs keeps its connections open.
        nodes[2].signal(Signal::SIGSTOP);
        self.some_row_fails().await;
        nodes[2].signal(Signal::SIGCONT);
        self.progress().await;
        self.count_faults(3);
    }

    async fn harm_relay(&self, Sender { proxy, command, relay }: &Sender, rng: &mut Rng) {
        sleep(Duration::from_millis(rng.u64(500..3000))).await;
        match rng.u8(..3) {
            0 => {
                assert_eq!(relay.borrow().exit_status(), None, "a relay exited by itself");
                relay.borrow().signal(Signal::SIGKILL);
                *relay.borrow_mut() = command.spawn(&["run"]);
            }
            1 => {
                relay.borrow().freeze();
                sleep(Duration::from_millis(rng.u64(200..3000))).await;
                relay.borrow().thaw();
            }
            _ => proxy.cut_all(),
        }
        self.count_faults(1);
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
        println!("{} rows, {} faults, {repeats} repeats", self.written.get(), self.faults.get());
        assert_eq!(seen.len(), self.written.get(), "rows are SENT that the broker does not have");
    }
}

async fn three_brokers() -> Kafka {
    let kafka = Kafka::start(3).await;
    kafka.create_topic("outbox", 6, &[("min.insync.replicas", "2")]).await;
    kafka
}

#[tokio::test]
#[ignore = "needs Java and Maven; see .ci/run"]
async fn kafka_loses_no_row_and_no_order_when_its_brokers_fail() {
    let (kafka, load) = (three_brokers().await, Load::new(20).await);

    let command = load.outbox.relay_to_kafka(&kafka.brokers());
    load.during(command, async |_| load.harm_brokers(&kafka, &mut Rng::with_seed(seed())).await).await;

    load.check(kafka.records("outbox").into_iter().filter_map(|record| record.value));
}

/// The relays are harmed too, one at a time.
pub async fn long_run_of_kafka(rows: usize, faults: usize) {
    let (kafka, load, began) = (three_brokers().await, Load::new(400).await, Instant::now());
    let is_long_enough = || load.written.get() >= rows && load.faults.get() >= faults;

    let faults = async |senders: &[Sender]| {
        let mut rng = Rng::with_seed(seed());
        let mut relays_rng = rng.fork();
        let brokers = async {
            while !is_long_enough() {
                load.harm_brokers(&kafka, &mut rng).await;
                let goal = load.written.get() + ROWS_BETWEEN_ROUNDS;
                while load.written.get() < goal {
                    let before = load.written.get();
                    eventually("the writer has room", async || load.written.get() > before).await;
                }
                println!("{} s: {} rows, {} faults", began.elapsed().as_secs(), load.written.get(), load.faults.get());
            }
        };
        let relays = async {
            while !is_long_enough() {
                load.harm_relay(&senders[relays_rng.usize(..senders.len())], &mut relays_rng).await;
            }
        };
        tokio::join!(brokers, relays);
    };
    load.during(load.outbox.relay_to_kafka(&kafka.brokers()), faults).await;

    load.check(kafka.records("outbox").into_iter().filter_map(|record| record.value));
}

#[tokio::test]
#[ignore = "needs RabbitMQ; see .ci/run"]
async fn rabbitmq_loses_no_row_and_no_order_when_it_is_killed() {
    let (rabbit, load) = (RabbitMq::start().await, Load::new(20).await);
    rabbit.declare("chaos").await;

    let faults = async |_: &[Sender]| {
        for _ in 0..2 {
            rabbit.kill();
            load.some_row_fails().await;
            rabbit.restart().await;
            load.progress().await;
            load.count_faults(1);
        }
    };
    load.during(load.outbox.relay_to_rabbitmq(&rabbit.url()), faults).await;

    load.check(rabbit.take("chaos").await.into_iter().map(|message| String::from_utf8(message.data).unwrap()));
}
