//! Binds `testkit` to the binary under test.

use testkit::{FakeFcm, Mysql, RelayCommand, RentalDb, Stack};

pub const BINARY: &str = env!("CARGO_BIN_EXE_outbox-relay");

/// Rental tables on the shared server, and a fake FCM.
pub async fn stack() -> Stack {
    Stack::new(BINARY).await
}

/// Rental tables on a dedicated server, and a fake FCM.
pub async fn stack_on(server: &Mysql) -> Stack {
    Stack {
        db: RentalDb::on(server).await,
        fcm: FakeFcm::start(),
        binary: BINARY.into(),
    }
}

/// The binary with no config yet.
pub fn relay() -> RelayCommand {
    RelayCommand::new(BINARY)
}
