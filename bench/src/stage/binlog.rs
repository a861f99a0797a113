//! How much a sender adds to the binlog.

use testkit::Database;

/// Each file begins with four bytes that are no event.
const FIRST_EVENT: u64 = 4;

/// File, start, type, server id, end and description.
type Event = (String, u64, String, u64, u64, String);

pub struct BinlogPosition {
    file: String,
    offset: u64,
}

impl BinlogPosition {
    pub async fn now(db: &Database) -> Self {
        let (file, offset, _) = files(db).await.pop().expect("a binlog file");
        Self { file, offset }
    }

    /// The size of the later transactions that insert nothing. The application only inserts, and a sender only updates.
    pub async fn sender_bytes_since(&self, db: &Database) -> u64 {
        let mut bytes = 0;
        for (file, ..) in files(db).await.into_iter().filter(|(file, ..)| *file >= self.file) {
            let offset = if file == self.file { self.offset } else { FIRST_EVENT };
            let events: Vec<Event> = db.query(&format!("SHOW BINLOG EVENTS IN '{file}' FROM {offset}")).await;
            for transaction in events.split_inclusive(|(_, _, kind, ..)| kind == "Xid") {
                if transaction.iter().all(|(_, _, kind, ..)| kind != "Write_rows") {
                    bytes += transaction.iter().map(|(_, start, _, _, end, _)| end - start).sum::<u64>();
                }
            }
        }
        bytes
    }
}

/// Name, size, and whether it is encrypted. The oldest comes first.
async fn files(db: &Database) -> Vec<(String, u64, String)> {
    db.query("SHOW BINARY LOGS").await
}
