//! Binds `testkit` to the binary under test.

use testkit::{Database, FakeFcm, Mysql, RelayCommand, RentalDb, Stack};

pub const BINARY: &str = env!("CARGO_BIN_EXE_outbox-relay");

/// Rental tables on the shared server, and a fake FCM.
pub async fn stack() -> Stack {
    Stack::new(BINARY).await
}

/// Rental tables on a dedicated server, and a fake FCM.
pub async fn stack_on(server: &Mysql) -> Stack {
    Stack { db: RentalDb::on(server).await, fcm: FakeFcm::start(), binary: BINARY.into() }
}

/// The binary with no config yet.
pub fn relay() -> RelayCommand {
    RelayCommand::new(BINARY)
}

/// The rental relay with three retries, 100 ms apart.
pub fn quick_retries(stack: &Stack) -> RelayCommand {
    stack.relay().set("retry.backoff", r#"["100ms", "100ms", "100ms"]"#)
}

/// One outbox row, as what follows FROM.
pub fn outbox_row(id: u64) -> String {
    format!("notification_push_outbox WHERE notification_push_outbox_id = {id}")
}

/// An open transaction of the application's that has locked `rows`, such as `member WHERE member_id = 1`.
pub async fn locking(db: &Database, rows: &str) -> mysql_async::Conn {
    use mysql_async::prelude::Queryable;
    let mut conn = db.conn().await;
    let sql = format!("BEGIN; SELECT * FROM {rows} FOR UPDATE");
    conn.query_drop(sql).await.expect("lock rows");
    conn
}
