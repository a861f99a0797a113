//! Every command of the runbook, with every preset, on rows that a relay has left in the state that it is for.

use std::{collections::BTreeSet, time::Duration};

use chrono::TimeDelta;
use serde_json::Value;
use testkit::{MockKafka, Push, RelayCommand, ReservedPort, Status, eventually, seoul_now};

use super::run;
use crate::{
    outbox::{Outbox, money_for, shipped, transfers},
    support::{relay, stack},
};

const RUNBOOK: &str = include_str!("../../../docs/runbook.md");
const MINUTE: Duration = Duration::from_secs(60);
/// Row 1 expired a day after it was written, row 2 failed, and row 3 waits for the set-up.
const EXPIRED: &str = "1";
const FAILED: &str = "2";
const WAITING: &str = "3";

/// Runs the runbook's commands, and keeps track of which.
struct Operator {
    command: RelayCommand,
    used: BTreeSet<&'static str>,
}

impl Operator {
    fn new(command: RelayCommand) -> Self {
        Self { command: command.set("message.max_bytes", 200), used: BTreeSet::new() }
    }

    /// `value` stands for the command's word in capitals.
    async fn run(&mut self, line: &'static str, value: &str) -> testkit::Output {
        self.used.insert(line);
        let fill = |word| if ["ID", "CODE", "COLUMN=VALUE"].contains(&word) { value } else { word };
        let yes = if line.starts_with("replay") || line.starts_with("cancel") { "--yes" } else { "" };
        run(&self.command, &format!("{} {yes} --json", line.split(' ').map(fill).collect::<Vec<_>>().join(" "))).await
    }

    /// The ids that it lists or takes.
    async fn rows(&mut self, line: &'static str, value: &str) -> Vec<String> {
        let result = self.run(line, value).await.expect_success().json();
        let rows = result.as_array().or(result["sample"].as_array()).unwrap();
        rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect()
    }

    async fn row(&mut self, id: &str) -> Value {
        self.run("show ID", id).await.expect_success().json()
    }

    /// `recipient` is that of row 2, and `lacking` the cause of row 3.
    async fn handle_the_incident(&mut self, recipient: &str, lacking: &str, outlives_15m: bool) {
        let relay = self.command.start().await;
        for (id, cause) in [(EXPIRED, "EXPIRED"), (FAILED, "BAD_MESSAGE"), (WAITING, lacking)] {
            eventually(cause, async || self.row(id).await["cause"] == cause).await;
        }
        relay.terminate().await;

        assert!(self.run("doctor", "").await.stdout.contains(lacking));
        let status = self.run("status", "").await.json();
        assert_eq!([&status["expired"], &status["failed"], &status["pending"]], [1, 1, 1]);
        assert_eq!(self.rows("list --match COLUMN=VALUE --since 1h", recipient).await, [FAILED]);
        assert_eq!(self.rows("list --status expired --ended-since 1h", "").await, [EXPIRED]);
        assert_eq!(self.rows("list --status failed --ended-since 2h", "").await, [FAILED]);
        assert_eq!(self.rows("list --status pending", "").await, [WAITING]);
        assert_eq!(self.rows("list --status pending --until 15m", "").await == [WAITING], outlives_15m);
        assert!(self.run("preview ID", FAILED).await.stderr.contains("message.max_bytes"));
        assert_eq!(self.rows("cancel --until 5m --dry-run", "").await, [WAITING]);
        assert_eq!(self.rows("replay --status expired --ended-since 2h --dry-run", "").await, [EXPIRED]);
        assert_eq!(self.rows("replay --status expired --ended-since 2h", "").await, [EXPIRED]);
        assert_eq!(self.rows("replay --status failed --cause CODE", "BAD_MESSAGE").await, [FAILED]);
        assert_eq!(self.rows("cancel --cause CODE", lacking).await, [WAITING]);
        for (id, cause) in [(EXPIRED, "REPLAYED"), (FAILED, "REPLAYED"), (WAITING, "CANCELLED")] {
            assert_eq!(self.row(id).await["cause"], cause);
        }
    }
}

#[tokio::test]
async fn with_the_rental_preset_every_command_does_its_job() {
    let stack = stack().await;
    let members = stack.db.add_members(2).await;
    let pushes = [
        Push::to(members[0]).aged(MINUTE * 1507),
        Push::to(members[1]).values(&*"x".repeat(250)),
        Push::to(members[0]).kind("A_NEW_KIND").aged(MINUTE * 6),
    ];
    stack.db.commit_all(&pushes).await;
    let mut operator = Operator::new(stack.relay());
    operator.handle_the_incident(&format!("member_id={}", members[1]), "NO_TEMPLATE", false).await;

    let _relay = stack.relay().start().await;
    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.count(Status::Sent).await, 2);
    // Only this preset's times depend on a zone.
    let held = stack.db.commit(Push::to(members[0]).created_at(seoul_now() - TimeDelta::hours(9))).await;
    stack.db.wait_for_row(held, "held", |row| row.error().starts_with("ZONE_MISMATCH")).await;
    assert_eq!(operator.rows("cancel --cause ZONE_MISMATCH", "").await, [held.to_string()]);
    assert!(operator.rows("replay --cause CANCELLED --ended-since 10m", "").await.contains(&held.to_string()));
    stack.db.wait_for_status(held, Status::Sent).await;

    let commands = RUNBOOK.split("outbox-relay ").skip(1).filter_map(|rest| rest.split(['`', '\n']).next());
    assert_eq!(operator.used, commands.collect());
}

#[tokio::test]
async fn with_each_preset_for_the_relays_own_table_every_command_does_its_job() {
    for preset in ["transfer", "webhook", "kafka", "rabbitmq", "stdout"] {
        let ((outbox, _fcm, transfer), kafka) = (transfers().await, MockKafka::with_topics(&["outbox"]));
        let nowhere = ReservedPort::find();
        let command = match preset {
            "transfer" => transfer,
            "webhook" => outbox.relay(),
            "kafka" => outbox.relay_to_kafka(&kafka.brokers()),
            "rabbitmq" => outbox.relay_to_rabbitmq(&format!("amqp://{}", nowhere.address())),
            _ => relay().without_fcm().database(&outbox.db).config(shipped("config/stdout.toml")),
        };
        add_rows(&outbox).await;

        Operator::new(command.clone()).handle_the_incident("recipient=2", "NO_DESTINATION", true).await;

        let _relay = command.start().await;
        // With no broker, a try is all that there can be.
        let tried =
            if preset == "rabbitmq" { "id = 1 AND last_error LIKE 'TRANSPORT%'" } else { "id = 1 AND status = 'SENT'" };
        outbox.wait_for_count(tried, 1).await;
    }
}

async fn add_rows(outbox: &Outbox) {
    let ago = |minutes: u32| format!("NOW() - INTERVAL {minutes} MINUTE");
    outbox.insert(&format!("{}, created_at = {}, expires_at = {}", money_for(1), ago(1507), ago(67))).await;
    outbox.insert("recipient = '2', payload = REPEAT('x', 250)").await;
    outbox.insert(&format!("{}, created_at = {}, destination = 'new'", money_for(1), ago(20))).await;
}
