use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use testkit::{Mysql, Process, Signal, eventually, eventually_some, scratch_dir};

/// Set for the copy of this test that plays the victim: where it reports its server.
const REPORT: &str = "TESTKIT_VICTIM_REPORT";

#[tokio::test]
async fn a_killed_test_process_leaves_no_server_and_no_folder() {
    if let Ok(report) = std::env::var(REPORT) {
        let server = Mysql::dedicated().start().await;
        let folder = scratch_dir();
        fs::write(report, format!("{} {}\n", server.address(), folder.path().display())).unwrap();
        return std::future::pending().await;
    }
    let folder = scratch_dir();
    let report = folder.path().join("report");
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim.arg("a_killed_test_process").env(REPORT, &report).stdout(std::process::Stdio::null());
    let victim = Process::spawn(&mut victim).unwrap();
    let read = async || fs::read_to_string(&report).ok().filter(|line| line.ends_with('\n'));
    let line = eventually_some("the victim has a server", read).await;
    let (address, its_folder) = line.trim_end().split_once(' ').unwrap();
    TcpStream::connect(address).unwrap();

    victim.signal(Signal::SIGKILL);

    eventually("its server is gone", async || TcpStream::connect(address).is_err()).await;
    eventually("its folder is gone", async || !Path::new(its_folder).exists()).await;
}
