//! Everything that a typical end-to-end test needs.

use std::path::{Path, PathBuf};

use crate::{FakeFcm, RelayCommand, RentalDb};

/// The repository's `config/rental.toml`.
pub fn rental_config() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("config").join("rental.toml")
}

/// The rental tables, a fake FCM, and the relay's binary to run between them.
pub struct Stack {
    pub db: RentalDb,
    pub fcm: FakeFcm,
    pub binary: PathBuf,
}

impl Stack {
    /// On the shared server, with a fake that speaks plain HTTP/1.1.
    pub async fn new(binary: impl Into<PathBuf>) -> Self {
        Self { db: RentalDb::new().await, fcm: FakeFcm::start(), binary: binary.into() }
    }

    /// The relay with `config/rental.toml`, pointed at this database and this fake.
    pub fn relay(&self) -> RelayCommand {
        RelayCommand::new(&self.binary).config(rental_config()).database(&self.db).fcm(&self.fcm)
    }
}
