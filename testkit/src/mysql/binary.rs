//! A server binary, and the initialised data folder that is cached for it.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::source::{cache_dir, fill_once, run};

#[derive(Clone)]
pub(super) struct Binary {
    path: PathBuf,
    pub is_mariadb: bool,
    pristine_data: PathBuf,
}

impl Binary {
    pub fn prepare(path: &Path) -> Result<Self> {
        let path = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
        let version = run(Command::new(&path).args(["--no-defaults", "--version"]))?;
        let mut hasher = DefaultHasher::new();
        (&path, &version).hash(&mut hasher);
        let binary = Self {
            path,
            is_mariadb: version.contains("MariaDB"),
            pristine_data: cache_dir().join(format!("data-{:016x}", hasher.finish())),
        };
        fill_once(&binary.pristine_data, |data| binary.initialise(data))?;
        Ok(binary)
    }

    pub fn copy_data_to(&self, data: &Path) -> Result<()> {
        run(Command::new("cp").arg("-R").arg(&self.pristine_data).arg(data))?;
        Ok(())
    }

    pub fn command(&self, data: &Path) -> Command {
        let mut command = Command::new(&self.path);
        command.arg("--no-defaults").arg(format!("--datadir={}", data.display()));
        // The server refuses to run as root without this, and only warns about it otherwise.
        command.arg("--user=root");
        command
    }

    fn initialise(&self, data: &Path) -> Result<()> {
        let redo_log = redo_log_flag(self.is_mariadb, SMALL_REDO_LOG);
        if self.is_mariadb {
            run(self.mariadb_installer()?.arg(format!("--datadir={}", data.display())).arg(redo_log))
                .context("cannot initialise MariaDB (on Debian this needs mariadb-client-core too)")?;
        } else {
            run(self.command(data).args(["--initialize-insecure", "--skip-log-bin", &redo_log]))?;
            // Each copy then makes up a server UUID of its own.
            fs::remove_file(data.join("auto.cnf"))?;
        }
        Ok(())
    }

    fn mariadb_installer(&self) -> Result<Command> {
        let base = self.path.ancestors().nth(2).context("mariadbd lies in no installation")?;
        let script = ["bin", "scripts"]
            .map(|folder| base.join(folder).join("mariadb-install-db"))
            .into_iter()
            .find(|script| script.is_file())
            .with_context(|| format!("no mariadb-install-db under {}", base.display()))?;
        let mut command = Command::new(script);
        command.arg("--no-defaults").arg(format!("--basedir={}", base.display()));
        command.args(["--auth-root-authentication-method=normal", "--skip-test-db", "--force"]);
        Ok(command)
    }
}

pub(super) const SMALL_REDO_LOG: &str = "32M";

pub(super) fn redo_log_flag(is_mariadb: bool, size: &str) -> String {
    if is_mariadb {
        format!("--innodb-log-file-size={size}")
    } else {
        // Loose, because MySQL before 8.0.30 does not know it.
        format!("--loose-innodb-redo-log-capacity={size}")
    }
}
