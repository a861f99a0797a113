//! Finds a server to run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::binary::Binary;
use crate::cleanup::scratch_dir;

const NOTHING_FOUND: &str = "\
no MySQL server was found. Do one of these:
  - install MySQL 8.0 or later, or MariaDB 10.11, so that `mysqld` is on PATH
  - set OUTBOX_TEST_MYSQLD to the path of a mysqld or mariadbd binary
  - install micromamba, which then fetches MySQL 8.4 from conda-forge
  - start Docker";

#[derive(Clone)]
pub(super) enum Source {
    Binary(Binary),
    Docker,
}

impl Source {
    /// Searches once per process. Blocks while it installs or initialises a server.
    pub fn find() -> Result<Self> {
        static FOUND: Mutex<Option<Source>> = Mutex::new(None);
        let mut found = FOUND.lock();
        match &*found {
            Some(source) => Ok(source.clone()),
            None => Ok(found.insert(Self::search()?).clone()),
        }
    }

    fn search() -> Result<Self> {
        let cached = cache_dir().join("mysql-8.4");
        let binary = if let Some(path) = env::var_os("OUTBOX_TEST_MYSQLD") {
            Binary::prepare(path.as_ref()).context("cannot use OUTBOX_TEST_MYSQLD")?
        } else if let Some(path) = on_path("mysqld") {
            Binary::prepare(&path)?
        } else if is_complete(&cached) || on_path("micromamba").is_some() {
            fill_once(&cached, install_from_conda_forge)?;
            Binary::prepare(&cached.join("bin/mysqld"))?
        } else if run(Command::new("docker").arg("info")).is_ok() {
            return Ok(Self::Docker);
        } else {
            bail!(NOTHING_FOUND);
        };
        Ok(Self::Binary(binary))
    }
}

fn install_from_conda_forge(prefix: &Path) -> Result<()> {
    eprintln!("Installing MySQL 8.4 from conda-forge into {} (once)", prefix.display());
    let mut command = Command::new("micromamba");
    command.args(["create", "--yes", "--quiet", "--prefix"]).arg(prefix);
    run(command.args(["--override-channels", "--channel", "conda-forge", "mysql-server=8.4"]))?;
    Ok(())
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

pub(super) fn cache_dir() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .unwrap_or_else(env::temp_dir)
        .join("outbox-relay")
}

fn is_complete(folder: &Path) -> bool {
    folder.is_dir() && folder.with_added_extension("complete").exists()
}

/// Has `fill` create a cache folder, unless an earlier or a concurrent process has done so.
pub(super) fn fill_once(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let lock = || -> io::Result<File> {
        fs::create_dir_all(cache_dir())?;
        let file = File::create(folder.with_added_extension("lock"))?;
        file.lock()?;
        Ok(file)
    };
    let _lock = lock().with_context(|| format!("cannot write to {}", cache_dir().display()))?;
    if !is_complete(folder) {
        // An interrupted attempt may have left either behind.
        fs::remove_file(folder.with_added_extension("complete")).ok();
        fs::remove_dir_all(folder).ok();
        fill(folder)?;
        File::create(folder.with_added_extension("complete"))?;
    }
    Ok(())
}

/// Runs a command to its end and returns what it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let folder = scratch_dir();
    let log = folder.path().join("output");
    let status = crate::Process::spawn_logging(command, &log)?.block_until_exit()?;
    let output = fs::read_to_string(log)?;
    ensure!(status.success(), "{command:?} failed ({status}):\n{output}");
    Ok(output)
}
