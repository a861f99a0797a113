//! Child processes and temporary folders that end with this process, even if it is killed.
//!
//! Every child joins one process group and every folder lies under one root. A watchdog shell reads
//! a pipe that only this process holds open; when the pipe closes, it kills the group and removes the root.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Wait, eventually};

const WATCHDOG_SCRIPT: &str = r#"
trap '' HUP INT TERM
containers=
while read -r name; do containers="$containers $name"; done
kill -s KILL -- "-$1"
[ -z "$containers" ] || docker rm --force --volumes $containers
for try in 1 2 3 4 5; do rm -rf "$2" && break; sleep 1; done
"#;

struct Watchdog {
    root: PathBuf,
    /// Keeps the children's process group in existence while no child runs.
    group_leader: Child,
    shell: Child,
}

static WATCHDOG: LazyLock<Watchdog> = LazyLock::new(|| {
    let root = TempDir::with_prefix("outbox-").expect("create a temporary folder").keep();
    let start = |arguments: &[&str]| {
        Command::new("/bin/sh")
            .arg("-c")
            .args(arguments)
            // Outside the terminal's group, so that Ctrl-C does not end it before it has cleaned up.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("start /bin/sh")
    };
    let group_leader = start(&["read -r line"]);
    let group = group_leader.id().to_string();
    let shell = start(&[WATCHDOG_SCRIPT, "watchdog", &group, &root.to_string_lossy()]);
    Watchdog { root, group_leader, shell }
});

/// A temporary folder, removed when it is dropped or when this process ends.
pub fn scratch_dir() -> TempDir {
    TempDir::with_prefix_in("t", &WATCHDOG.root).expect("create a temporary folder")
}

pub(crate) fn remove_container_at_exit(name: &str) -> io::Result<()> {
    let mut pipe = WATCHDOG.shell.stdin.as_ref().expect("the watchdog's pipe");
    io::Write::write_all(&mut pipe, format!("{name}\n").as_bytes())
}

/// A child process, killed when it is dropped or when this process ends.
pub struct Process(Mutex<Child>);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let group = WATCHDOG.group_leader.id().cast_signed();
        let child = command.process_group(group).stdin(Stdio::null()).spawn()?;
        Ok(Self(Mutex::new(child)))
    }

    /// Adds its output to the file `log`.
    pub fn spawn_logging(command: &mut Command, log: &Path) -> anyhow::Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        Self::spawn(command.stdout(log.try_clone()?).stderr(log))
            .with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// Waits for a server's start, and shows its log if it exits instead.
    pub(crate) async fn wait_until_started(&self, log: &Path, mut has_started: impl AsyncFnMut() -> bool) {
        eventually(&format!("the server of {} has started", log.display()), async || {
            assert!(
                self.exit_status().is_none(),
                "the server exited:\n{}",
                fs::read_to_string(log).unwrap_or_default()
            );
            has_started().await
        })
        .await;
    }

    pub fn pid(&self) -> u32 {
        self.0.lock().id()
    }

    /// Does nothing if the process has exited.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.0.lock();
        if matches!(child.try_wait(), Ok(None)) {
            kill(Pid::from_raw(child.id().cast_signed()), signal).expect("signal a child");
        }
    }

    /// `None` while the process runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.0.lock().try_wait().expect("ask for a child's status")
    }

    pub(crate) fn block_until_exit(self) -> io::Result<ExitStatus> {
        self.0.lock().wait()
    }

    pub async fn wait_for_exit(&self) -> ExitStatus {
        let description = format!("process {} exits", self.pid());
        Wait::default().until(&description, || self.exit_status()).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.0.get_mut();
        child.kill().ok();
        child.wait().ok();
    }
}
