//! Profiles a process with `perf record`.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use testkit::{Process, Signal};

const TIME_TO_ATTACH: Duration = Duration::from_millis(500);

pub struct Recording(Process);

impl Recording {
    pub async fn start(pid: u32, output: &Path, options: &[String]) -> Result<Self> {
        let mut command = Command::new("perf");
        command.args(["record", "--no-buildid-cache", "--pid", &pid.to_string(), "--output"]).arg(output).args(options);
        let process = Process::spawn(&mut command).context("cannot run perf; is it installed?")?;
        tokio::time::sleep(TIME_TO_ATTACH).await;
        ensure!(process.exit_status().is_none(), "perf could not attach; its message is above");
        Ok(Self(process))
    }

    pub async fn finish(self) {
        self.0.signal(Signal::SIGINT);
        self.0.wait_for_exit().await;
    }
}
