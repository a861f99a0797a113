//! Outbox tables of several shapes, with the stdout destination.

use std::{fs, time::Duration};

use tempfile::TempDir;
use testkit::{Database, RelayCommand, scratch_dir};

use crate::support::relay;

pub struct Layout {
    pub name: &'static str,
    /// The columns and indexes that set it apart. `None` is the relay's own table.
    definition: Option<&'static str>,
    config: &'static str,
    /// For pending, sent, failed and expired.
    words: [&'static str; 4],
    /// A row's id as the commands write it.
    id: fn(u64) -> String,
    id_in_sql: fn(&str) -> String,
}

const USUAL_WORDS: [&str; 4] = ["PENDING", "SENT", "FAILED", "EXPIRED"];

pub static LAYOUTS: &[Layout] = &[
    Layout {
        name: "the relay's own",
        definition: None,
        config: "",
        words: USUAL_WORDS,
        id: |number| number.to_string(),
        id_in_sql: str::to_owned,
    },
    Layout {
        name: "binary ids, numbers for statuses, no purge index",
        definition: Some("id BINARY(16) PRIMARY KEY, status TINYINT NOT NULL"),
        config: "[outbox.columns]\n[outbox.statuses]\npending = '0'\nsent = '1'\nfailed = '2'\nexpired = '3'",
        words: ["0", "1", "2", "3"],
        id: |number| format!("{number:032}"),
        id_in_sql: |id| format!("x'{id}'"),
    },
    Layout {
        name: "text ids, one word for failed and expired, an expiry column",
        definition: Some(
            "id VARCHAR(40) PRIMARY KEY, status VARCHAR(10), valid_until DATETIME NULL, KEY (status, created_at)",
        ),
        config: "[outbox.columns]\nexpires_at = 'valid_until'\n\
                 [outbox.statuses]\npending = 'new'\nsent = 'done'\nfailed = 'dead'\nexpired = 'dead'",
        words: ["new", "done", "dead", "dead"],
        id: |number| format!("it's {number:03}"),
        id_in_sql: |id| format!("\"{id}\""),
    },
];

pub struct Fixture {
    pub db: Database,
    pub relay: RelayCommand,
    layout: &'static Layout,
    _folder: TempDir,
}

impl Fixture {
    pub async fn new(layout: &'static Layout, more_config: &str) -> Self {
        let (db, folder) = (Database::new().await, scratch_dir());
        let file = folder.path().join("relay.toml");
        fs::write(&file, format!("[database]\ntime_zone = 'UTC'\n[stdout]\n{}\n{more_config}", layout.config)).unwrap();
        let relay = relay().without_fcm().config(file).database(&db);
        match layout.definition {
            None => drop(relay.output(&["migrate"]).await.expect_success()),
            Some(definition) => {
                let create = format!(
                    "CREATE TABLE outbox (payload TEXT, retry_count INT NULL, next_retry_at DATETIME NULL, \
                     last_error VARCHAR(80) NULL, created_at DATETIME NULL, updated_at DATETIME NULL, \
                     {definition}, KEY (status, next_retry_at))"
                );
                db.execute(&create).await;
            }
        }
        Self { db, relay, layout, _folder: folder }
    }

    pub fn id(&self, number: u64) -> String {
        (self.layout.id)(number)
    }

    pub async fn add(&self, number: u64, status: &str, age: Duration) {
        let position = ["pending", "sent", "failed", "expired"].iter().position(|name| *name == status).unwrap();
        let last_error = ["NULL", "NULL", "'REJECTED: HTTP 422'", "'EXPIRED: the TTL ended'"][position];
        let (id, word) = ((self.layout.id_in_sql)(&self.id(number)), self.layout.words[position]);
        let time = format!("NOW() - INTERVAL {} SECOND", age.as_secs());
        self.execute(&format!(
            "INSERT INTO outbox (id, payload, status, last_error, created_at, updated_at) \
             VALUES ({id}, 'payload {number}', '{word}', {last_error}, {time}, {time})"
        ))
        .await;
    }

    pub async fn set(&self, number: u64, assignments: &str) {
        let id = (self.layout.id_in_sql)(&self.id(number));
        self.execute(&format!("UPDATE outbox SET {assignments} WHERE id = {id}")).await;
    }

    async fn execute(&self, sql: &str) {
        self.db.execute(&format!("SET time_zone = '+00:00'; {sql}")).await;
    }

    /// The numbers of the rows that `list` shows with these filters, in ascending order.
    pub async fn listed(&self, filters: &[&str]) -> Vec<u64> {
        let rows = self.relay.output(&[&["list", "--json"], filters].concat()).await.expect_success().json();
        let number = |row: &serde_json::Value| row["id"].as_str()?.rsplit(' ').next()?.parse().ok();
        let mut numbers: Vec<u64> = rows.as_array().unwrap().iter().map(|row| number(row).unwrap()).collect();
        numbers.sort_unstable();
        numbers
    }
}
