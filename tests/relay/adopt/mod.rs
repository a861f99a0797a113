//! `adopt`, from a table's definition to delivery.

mod files;
mod marking;
mod order;
mod refusals;
mod shapes;
mod writers;

use std::{fs, path::PathBuf};

use testkit::{Mysql, Output, RelayCommand};

use crate::{
    outbox::{Outbox, with_webhook},
    support::relay,
};

/// A table with a status word, three rows of history and two unsent ones.
const EVENTS: &str = "CREATE TABLE events (
        id BIGINT AUTO_INCREMENT PRIMARY KEY, event_type VARCHAR(40) NOT NULL DEFAULT 'paid', body TEXT NOT NULL,
        status VARCHAR(12) NOT NULL DEFAULT 'NEW', published_at DATETIME NULL, KEY (status));
    INSERT INTO events (body, status) VALUES ('old', 'DONE'), ('a', 'NEW'), ('old', 'DONE'), ('old', 'DEAD'), ('b', 'NEW')";
const APPLY: &[&str] = &["--apply", "--pending", "status = 'NEW'"];

/// A database whose outbox is named `events`.
struct App {
    outbox: Outbox,
    config: PathBuf,
}

impl std::ops::Deref for App {
    type Target = Outbox;

    fn deref(&self) -> &Outbox {
        &self.outbox
    }
}

impl App {
    async fn with(sql: &str) -> Self {
        Self::on(&Mysql::shared().await, sql).await
    }

    async fn on(server: &Mysql, sql: &str) -> Self {
        let outbox = Outbox::without_table(server).await;
        outbox.db.execute(sql).await;
        let config = outbox.write_file("placeholder", "").with_file_name("relay.toml");
        Self { outbox, config }
    }

    fn command(&self) -> RelayCommand {
        relay().without_fcm().database(&self.db).config(&self.config)
    }

    async fn adopt(&self, flags: &[&str]) -> Output {
        self.command().output(&[&["adopt", "events"], flags].concat()).await
    }

    /// With the configuration as `adopt` wrote it.
    fn relay(&self) -> RelayCommand {
        with_webhook(self.command(), "default", &self.hook.url())
    }

    fn config_text(&self) -> String {
        fs::read_to_string(&self.config).unwrap()
    }

    fn sql_text(&self) -> String {
        fs::read_to_string(self.config.with_extension("sql")).unwrap()
    }

    async fn definition(&self) -> String {
        let (_, definition): (String, String) = self.db.value("SHOW CREATE TABLE events").await;
        definition.split(") ENGINE").next().unwrap().to_owned()
    }

    async fn wait_until_none(&self, condition: &str) {
        let sql = format!("SELECT COUNT(*) FROM events WHERE {condition}");
        testkit::eventually(&sql, async || self.db.value::<u64>(&sql).await == 0).await;
    }

    async fn wait_until_all_are_sent(&self) {
        self.wait_until_none("relay_status <> 'SENT'").await;
    }

    fn sorted_bodies(&self) -> Vec<String> {
        let mut bodies = self.bodies();
        bodies.sort();
        bodies
    }
}
