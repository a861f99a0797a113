//! Installs and runs the Debezium driver in `bench/peer`.

use std::{
    fs::{self, File},
    ops::Deref,
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::{Database, FakeFcm, Process, eventually, scratch_dir};

use crate::lab::{cache, repository, run};

const TUNED_HEAP: &str = "-Xmx512m";

#[derive(Clone, Copy, PartialEq)]
pub enum Settings {
    Default,
    Tuned,
}

/// The jars and the compiled driver.
pub struct Installation {
    class_path: String,
    in_flight: u32,
}

impl Installation {
    /// The driver will keep at most `in_flight` requests in flight.
    pub fn prepare(in_flight: u32) -> Result<Self> {
        let (project, folder) = (repository().join("bench/peer"), cache()?.join("peer"));
        let (jar_list, classes) = (folder.join("jars.txt"), folder.join("classes"));
        eprintln!("Asking Maven for Debezium's jars");
        run(Command::new("mvn")
            .current_dir(&project)
            .args(["--batch-mode", "--quiet", "dependency:build-classpath"])
            .arg(format!("-Dmdep.outputFile={}", jar_list.display())))?;
        let class_path = format!("{}:{}", classes.display(), fs::read_to_string(jar_list)?);
        run(Command::new("javac")
            .current_dir(&project)
            .args(["-proc:none", "-sourcepath", ".", "-Xprefer:source", "-cp", &class_path, "Peer.java", "-d"])
            .arg(classes))?;
        Ok(Self { class_path, in_flight })
    }

    /// Returns once the engine reads the binlog.
    pub async fn start(&self, settings: Settings, db: &Database, fcm: &FakeFcm) -> Result<Peer> {
        db.grant("SELECT, RELOAD, SHOW DATABASES, LOCK TABLES ON *.*").await;
        let templates = fs::read_to_string(repository().join("config/rental-templates.toml"))?;
        let driver = json!({
            "debezium": engine_properties(settings, db),
            "jdbc_url": format!(
                "jdbc:{}?sslMode=DISABLED&allowPublicKeyRetrieval=true&useLocalSessionState=true",
                db.url()
            ),
            "endpoint": fcm.url(),
            "in_flight": self.in_flight,
            "key_file": fcm.key_file(),
            "templates": toml::from_str::<Value>(&templates)?,
        });
        let folder = scratch_dir();
        let driver_file = folder.path().join("settings.json");
        fs::write(&driver_file, driver.to_string())?;

        let log = File::create(folder.path().join("log"))?;
        let mut java = Command::new("java");
        if settings == Settings::Tuned {
            java.arg(TUNED_HEAP);
        }
        java.args(["-cp", &self.class_path, "Peer"]).arg(driver_file).stdout(log.try_clone()?).stderr(log);
        let peer = Peer { process: Process::spawn(&mut java).context("cannot run java")?, folder };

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

fn engine_properties(settings: Settings, db: &Database) -> Value {
    let address = db.server().address();
    let table = format!("{}.notification_push_outbox", db.name());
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
            ("column.include.list", &format!("{table}.notification_push_outbox_id")),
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
