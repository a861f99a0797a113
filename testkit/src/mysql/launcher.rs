//! Starts and stops one server, as a child process or in a container.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::binary::Binary;
use super::source::{Source, run};
use crate::cleanup::{Process, remove_container_at_exit, scratch_dir};
use crate::{ReservedPort, Signal};

const IMAGE: &str = "mysql:8.4";

pub(super) struct Launcher {
    kind: Kind,
    port: ReservedPort,
    folder: TempDir,
}

enum Kind {
    Native { binary: Binary, flags: Vec<String> },
    Container { name: String },
}

impl Launcher {
    /// Prepares a server's data without starting it. Blocks.
    pub fn create(source: Source, mut flags: Vec<String>) -> Result<Self> {
        let (port, folder) = (ReservedPort::find(), scratch_dir());
        let address = port.address();
        flags.insert(0, format!("--server-id={}", address.port()));
        let kind = match source {
            Source::Binary(binary) => {
                binary.copy_data_to(&folder.path().join("data"))?;
                Kind::Native { binary, flags }
            }
            Source::Docker => {
                let name = format!("outbox-test-{}-{}", std::process::id(), address.port());
                remove_container_at_exit(&name)?;
                let mut create = Command::new("docker");
                create.args(["create", "--name", &name, "--publish", &format!("{address}:3306")]);
                run(create.args(["--env", "MYSQL_ALLOW_EMPTY_PASSWORD=1", IMAGE]).args(flags))?;
                Kind::Container { name }
            }
        };
        Ok(Self { kind, port, folder })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn log(&self) -> String {
        let bytes = fs::read(self.folder.path().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The returned process runs for as long as the server does.
    pub fn spawn(&self) -> Result<Process> {
        let folder = self.folder.path();
        let mut command;
        match &self.kind {
            Kind::Native { binary, flags } => {
                command = binary.command(&self.data_dir());
                command.args([
                    format!("--bind-address={}", self.address().ip()),
                    format!("--port={}", self.address().port()),
                    format!("--socket={}/socket", folder.display()),
                    format!("--pid-file={}/pid", folder.display()),
                    format!("--tmpdir={}", folder.display()),
                    "--secure-file-priv=".to_owned() + &folder.to_string_lossy(),
                ]);
                command.args(flags);
            }
            Kind::Container { name } => {
                command = Command::new("docker");
                command.args(["start", "--attach", name]);
            }
        }
        Process::spawn_logging(&mut command, &folder.join("log"))
    }

    pub fn signal(&self, process: &Process, signal: Signal) {
        match &self.kind {
            Kind::Native { .. } => process.signal(signal),
            Kind::Container { name } => {
                run(Command::new("docker").args(["kill", "--signal", signal.as_str(), name]))
                    .expect("signal the container");
            }
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Kind::Container { name } = &self.kind {
            run(Command::new("docker").args(["rm", "--force", "--volumes", name])).ok();
        }
    }
}
