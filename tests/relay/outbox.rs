//! The relay's own table with a webhook receiver: the setting for tests that are not about rentals.

use std::fs;
use std::path::{Path, PathBuf};

use mysql_async::prelude::Queryable;
use tempfile::TempDir;
use testkit::{Database, FakeFcm, FakeWebhook, HttpRequest, Mysql, RelayCommand, Wait, eventually, scratch_dir};

use crate::support::relay;

pub const SECRET: &str = "whsec_dGhlIGZpcnN0IHNlY3JldCBvZiB0aGUgdGVzdHMhISE=";

/// A file of this repository.
pub fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The text of the first block in `language` on a page of the docs that contains `text`.
pub fn documented(page: &str, language: &str, text: &str) -> String {
    let page = fs::read_to_string(shipped("docs").join(page)).unwrap();
    let mut blocks = page.split("```").skip(1).step_by(2);
    let block = blocks.find_map(|block| {
        let code = block.strip_prefix(language)?.strip_prefix('\n')?;
        code.contains(text).then_some(code)
    });
    block.expect("such a block in the docs").to_owned()
}

/// Adds a webhook destination that posts to `url`. The one named `default` gets the rows that name none.
pub fn with_webhook(command: RelayCommand, name: &str, url: &str) -> RelayCommand {
    let command = command.set("dispatch.destination", "default");
    command.set(&format!("webhooks.{name}.url"), url).set(&format!("webhooks.{name}.secrets"), format!("[{SECRET:?}]"))
}

/// What a start that must fail printed.
pub async fn refusal(command: &RelayCommand) -> String {
    let relay = command.spawn(&["run"]);
    let exit = || {
        assert!(!relay.logs().contains(" ready "), "the relay started");
        relay.exit_status()
    };
    assert_eq!(Wait::default().until("the relay exits", exit).await.code(), Some(1));
    relay.logs()
}

pub fn body(request: &HttpRequest) -> String {
    String::from_utf8(request.body.to_vec()).unwrap()
}

#[derive(Debug, PartialEq)]
pub struct State {
    pub status: String,
    pub retry_count: u32,
    pub last_error: String,
}

pub struct Outbox {
    pub db: Database,
    pub hook: FakeWebhook,
    folder: TempDir,
}

impl Outbox {
    pub async fn new() -> Self {
        Self::on(&Mysql::shared().await).await
    }

    pub async fn on(server: &Mysql) -> Self {
        let outbox = Self::without_table(server).await;
        outbox.relay().output(&["migrate"]).await.expect_success();
        outbox
    }

    pub async fn without_table(server: &Mysql) -> Self {
        Self { db: Database::on(server).await, hook: FakeWebhook::start(), folder: scratch_dir() }
    }

    /// `config/webhook.toml` with only the three keys that it needs.
    pub fn relay(&self) -> RelayCommand {
        let command = relay().without_fcm().database(&self.db);
        let command = command.config(shipped("config/webhook.toml"));
        with_webhook(command, "default", &self.hook.url())
    }

    /// `config/kafka.toml`, whose topic is `outbox`.
    pub fn relay_to_kafka(&self, brokers: &str) -> RelayCommand {
        let command = relay().without_fcm().database(&self.db).config(shipped("config/kafka.toml"));
        command.set("kafka.default.brokers", brokers)
    }

    /// `config/rabbitmq.toml`.
    pub fn relay_to_rabbitmq(&self, url: &str) -> RelayCommand {
        relay().without_fcm().database(&self.db).config(shipped("config/rabbitmq.toml")).set("amqp.default.url", url)
    }

    /// A relay whose poller does not come by itself during a test, so only events move rows.
    pub fn relay_without_polls(&self) -> RelayCommand {
        self.relay().set("poller.interval", "10m")
    }

    pub fn write_file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    /// Inserts one row, as in `insert("payload = 'a', ordering_key = 'k'")`, and returns its id.
    pub async fn insert(&self, assignments: &str) -> u64 {
        let mut conn = self.db.conn().await;
        let sql = format!("INSERT INTO outbox SET {assignments}");
        conn.query_drop(sql).await.unwrap();
        conn.last_insert_id().unwrap_or_default()
    }

    /// Inserts `count` rows in one statement. `values` may use `n`, which counts from 0.
    pub async fn insert_many(&self, count: usize, columns: &str, values: &str) {
        let digits = (0..10).map(|digit| format!("SELECT {digit} AS d"));
        let digits = digits.collect::<Vec<_>>().join(" UNION ALL ");
        let places = 0..count.ilog10() + 1;
        let n = places.clone().map(|i| format!("{} * t{i}.d", 10_u32.pow(i)));
        let tables = places.map(|i| format!("({digits}) t{i}"));
        let sql = format!(
            "INSERT INTO outbox ({columns}) SELECT {values} \
             FROM (SELECT {} AS n FROM {}) numbers WHERE n < {count} ORDER BY n",
            n.collect::<Vec<_>>().join(" + "),
            tables.collect::<Vec<_>>().join(", ")
        );
        self.db.execute(&sql).await;
    }

    pub async fn state(&self, id: u64) -> State {
        let sql = format!("SELECT status, retry_count, IFNULL(last_error, '') FROM outbox WHERE id = {id}");
        let (status, retry_count, last_error) = self.db.value(&sql).await;
        State { status, retry_count, last_error }
    }

    pub async fn wait_for_status(&self, id: u64, status: &str) -> State {
        self.wait_for_state(id, status, |state| state.status == status).await
    }

    pub async fn wait_for_error(&self, id: u64, text: &str) -> State {
        self.wait_for_state(id, text, |state| state.last_error.contains(text)).await
    }

    async fn wait_for_state(&self, id: u64, wanted: &str, is: impl Fn(&State) -> bool) -> State {
        let mut wait = Wait::default();
        loop {
            let state = self.state(id).await;
            if is(&state) {
                return state;
            }
            wait.pause(format!("row {id} shows {wanted}; it is {state:?}")).await;
        }
    }

    pub async fn count(&self, condition: &str) -> usize {
        let sql = format!("SELECT COUNT(*) FROM outbox WHERE {condition}");
        self.db.value(&sql).await
    }

    pub async fn wait_for_count(&self, condition: &str, wanted: usize) {
        let mut wait = Wait::default();
        loop {
            let count = self.count(condition).await;
            if count == wanted {
                return;
            }
            wait.pause(format!("{wanted} rows have {condition}; {count} do")).await;
        }
    }

    /// The bodies that the receiver has had, in order of arrival.
    pub fn bodies(&self) -> Vec<String> {
        let requests = self.hook.requests();
        requests.iter().map(|request| body(request)).collect()
    }
}

/// A dedicated server that records how many rows each statement examines.
pub struct StatementLog {
    pub server: Mysql,
}

impl StatementLog {
    pub async fn start() -> Self {
        let flags = Mysql::dedicated().flag("--long-query-time=0").flag("--log-output=TABLE");
        Self { server: flags.start().await }
    }

    /// Connections that are open already may go unrecorded.
    pub async fn record(&self) {
        self.server.execute("SET GLOBAL slow_query_log = ON").await;
    }

    /// Waits for some polls, and gives the cost of the relay's dearest statement.
    /// The count behind the backlog gauges and the look at the table's definition are no part of a poll.
    pub async fn most_rows_examined(&self, db: &Database) -> u64 {
        let name = db.name();
        let statements =
            format!("FROM mysql.slow_log WHERE user_host LIKE '{name}%' AND sql_text NOT RLIKE 'SUM[(]|^SHOW'");
        let polls = format!("SELECT COUNT(*) {statements} AND sql_text LIKE '%FORCE INDEX (`due`)%'");
        let before: u64 = db.value(&polls).await;
        eventually("the relay has polled", async || db.value::<u64>(&polls).await > before + 50).await;
        let dearest = format!("SELECT rows_examined, sql_text {statements} ORDER BY rows_examined DESC LIMIT 1");
        let (rows, sql): (u64, String) = db.value(&dearest).await;
        println!("{rows} rows: {sql:.600}");
        rows
    }
}

/// `config/transfer.toml` on the own table, with a token `token-N` for users 1 to 3.
pub async fn transfers() -> (Outbox, FakeFcm, RelayCommand) {
    let (outbox, fcm) = (Outbox::new().await, FakeFcm::start());
    let config = shipped("config/transfer.toml");
    let text = fs::read_to_string(&config).unwrap();
    let (create, _) = text[text.find("CREATE TABLE").unwrap()..].split_once(';').unwrap();
    outbox.db.execute(&create.replace('#', "")).await;
    let tokens = "INSERT INTO push_tokens (user_id, token) VALUES ('1', 'token-1'), ('2', 'token-2'), ('3', 'token-3')";
    outbox.db.execute(tokens).await;
    let command = relay().config(config).database(&outbox.db).fcm(&fcm);
    (outbox, fcm, command)
}

/// The assignments for a row that `config/transfer.toml` sends to `user`.
pub fn money_for(user: u32) -> String {
    format!(
        r#"kind = 'MONEY_RECEIVED', recipient = '{user}', payload = '{{"sender": "account 7", "amount": "15,000 KRW"}}'"#
    )
}
