//! What a process has used, as Linux counts it.

use std::{fs, time::Duration};

use nix::{time::ClockId, unistd::Pid};

/// User and system time of all threads, ended ones included.
pub fn cpu_time(pid: u32) -> Duration {
    let time = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed())).and_then(ClockId::now);
    time.unwrap_or_else(|error| panic!("cannot read the CPU time of process {pid}: {error}")).into()
}

/// The part of [`cpu_time`] that a JVM spent compiling. It shows whether the warm-up was long enough.
pub fn jit_time(pid: u32) -> Duration {
    let compiling = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).ok();
        read("comm").filter(|name| name.contains("CompilerThre"))?;
        read("schedstat")?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(compiling).sum()
}

/// The most resident memory since the process started.
pub fn peak_megabytes(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let kibibytes: Option<f64> = field.and_then(|number| number.trim().parse().ok());
    kibibytes.unwrap_or_else(|| panic!("cannot read the peak memory of process {pid}")) * 1024.0 / 1e6
}
