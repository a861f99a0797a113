//! Installs and runs the Debezium driver in `bench/peer`.

use std::{fs, ops::Deref, process::Command};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::{Database, FakeFcm, Kafka, Process, eventually, maven_class_path, scratch_dir};

use crate::lab::repository;

const TUNED_HEAP: &str = "-Xmx512m";

#[derive(Clone, Copy, PartialEq)]
pub enum Settings {
    Default,
    Tuned,
}

/// The jars and the compiled driver.
pub struct Installation {
    class_path: String,
}

impl Installation {
    pub fn prepare() -> Result<Self> {
        eprintln!("Asking Maven for Debezium's jars");
        Ok(Self { class_path: maven_class_path(&repository().join("bench/peer"), "Peer.java")? })
    }

    /// The driver will keep at most `in_flight` requests in flight.
    pub async fn start_for_fcm(
        &self,
        settings: Settings,
        db: &Database,
        fcm: &FakeFcm,
        in_flight: u32,
    ) -> Result<Peer> {
        let table = "notification_push_outbox";
        let mut properties = engine_properties(settings, db, table);
        if settings == Settings::Tuned {
            properties["column.include.list"] = format!("{}.{table}.{table}_id", db.name()).into();
        }
        let templates = fs::read_to_string(repository().join("config/rental-templates.toml"))?;
        let driver = json!({
            "debezium": properties,
            "endpoint": fcm.url(),
            "in_flight": in_flight,
            "key_file": fcm.key_file(),
            "templates": toml::from_str::<Value>(&templates)?,
        });
        self.start(settings, db, driver).await
    }

    /// Debezium's outbox router, tuned, on the table `outbox`.
    pub async fn start_for_kafka(&self, db: &Database, kafka: &Kafka, deletes: bool) -> Result<Peer> {
        let mut properties = engine_properties(Settings::Tuned, db, "outbox");
        properties["transforms"] = "outbox".into();
        properties["transforms.outbox.type"] = "io.debezium.transforms.outbox.EventRouter".into();
        self.start(Settings::Tuned, db, json!({"debezium": properties, "brokers": kafka.brokers(), "deletes": deletes}))
            .await
    }

    /// Returns once the engine reads the binlog.
    async fn start(&self, settings: Settings, db: &Database, mut driver: Value) -> Result<Peer> {
        db.grant("SELECT, RELOAD, SHOW DATABASES, LOCK TABLES ON *.*").await;
        let options = "sslMode=DISABLED&allowPublicKeyRetrieval=true&useLocalSessionState=true";
        driver["jdbc_url"] = format!("jdbc:{}?{options}", db.url()).into();
        let folder = scratch_dir();
        let driver_file = folder.path().join("settings.json");
        fs::write(&driver_file, driver.to_string())?;

        let mut java = Command::new("java");
        if settings == Settings::Tuned {
            java.arg(TUNED_HEAP);
        }
        java.args(["-cp", &self.class_path, "Peer"]).arg(driver_file);
        let peer = Peer { process: Process::spawn_logging(&mut java, &folder.path().join("log"))?, folder };

        let streams = format!(
            "SELECT COUNT(*) FROM information_schema.processlist WHERE user = '{}' AND command LIKE 'Binlog Dump%'",
            db.name()
        );
        eventually("Debezium reads the binlog", async || {
            assert_eq!(peer.exit_status(), None, "Debezium ended as it started");
            db.value::<u64>(&streams).await > 0
        })
        .await;
        Ok(peer)
    }
}

fn engine_properties(settings: Settings, db: &Database, table: &str) -> Value {
    let address = db.server().address();
    let table = format!("{}.{table}", db.name());
    let mut properties = json!({
        "name": "peer",
        "topic.prefix": "peer",
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
        "database.hostname": address.ip().to_string(),
        "database.port": address.port().to_string(),
        "database.user": db.name(),
        "database.password": Database::PASSWORD,
        "database.server.id": "1",
        "database.ssl.mode": "disabled",
        "database.allowPublicKeyRetrieval": "true",
        "database.connectionTimeZone": "UTC",
        "database.include.list": db.name(),
        "table.include.list": table,
        "snapshot.mode": "no_data",
        "skipped.operations": "u,d,t",
        "include.schema.changes": "false",
    });
    if settings == Settings::Tuned {
        for (key, value) in [
            ("poll.interval.ms", "1"),
            ("max.batch.size", "2048"),
            ("max.queue.size", "16384"),
            ("record.processing.threads", "1"),
            ("statistics.metrics.enabled", "false"),
            ("extended.headers.enabled", "false"),
        ] {
            properties[key] = value.into();
        }
    }
    properties
}

/// Killed when dropped; if the run is failing, its output is printed.
pub struct Peer {
    process: Process,
    folder: TempDir,
}

impl Deref for Peer {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("--- Debezium's output:\n{log}");
        }
    }
}
