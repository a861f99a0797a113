//! The application's side: creates the tables and writes rows.
//!
//! Rows are generated in the server, from a table of numbers, and each is a function of its id.

use std::{cell::Cell, ops::Range};

use futures_util::future::join_all;
use mysql_async::{Conn, prelude::Queryable};
use testkit::{Database, Mysql, RentalDb};

pub type Ids = Range<u64>;

/// Of the finished rows, those whose id this divides are FAILED.
pub const FAILED_EVERY: u64 = 1000;

const RECIPIENTS: u64 = 5000;
const ROWS_PER_STATEMENT: u64 = 10_000;
/// As long as a real registration token.
const TOKEN_LENGTH: usize = 163;
const SEOUL_NOW: &str = "(UTC_TIMESTAMP(6) + INTERVAL 9 HOUR)";
const HEADERS: &str = "JSON_OBJECT('traceparent', CONCAT('00-', LPAD(HEX(id), 32, '0'), '-b7ad6b7169203331-01'), \
                       'tracestate', 'vendor=1', 'x-tenant', CONCAT('tenant-', id % 100))";
const RENTAL_COLUMNS: &str = "notification_push_outbox (notification_push_outbox_id, notification_id, receiver_id, \
                              delivery_status, retry_count, next_retry_at, last_error, created_at, updated_at)";

/// What new rows look like. The first three are for the rental table, and the rest for the relay's own.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// Rows of another table that are written with each outbox row.
    pub other_rows: u64,
    pub age: Age,
    /// A row goes to the member with its own id. See [`Outbox::add_members_up_to`].
    pub has_own_recipient: bool,
    /// A row's ordering key is its id modulo this. Shapes that differ here share no key.
    pub keys: Option<u64>,
    /// The rows take turns among this many webhooks. See [`webhook_name`].
    pub destinations: Option<u64>,
    pub deliver_in_seconds: Option<u64>,
    /// Bytes added to the payload.
    pub padding: usize,
    /// Three headers, as a traced service writes them.
    pub has_headers: bool,
}

impl Shape {
    pub fn with_keys(keys: u64) -> Self {
        Self { keys: Some(keys), ..Self::default() }
    }
}

#[derive(Clone, Copy, Default)]
pub enum Age {
    #[default]
    New,
    /// One to four minutes, in no order.
    Overdue,
    /// Eleven minutes, which is past the rental table's TTL.
    Expired,
}

#[derive(Clone, Copy, PartialEq)]
enum Table {
    Rental,
    Own,
    /// As Debezium's outbox router wants it. A sent row is deleted.
    Router,
}

pub struct Outbox {
    pub db: Database,
    table: Table,
    next_id: Cell<u64>,
}

/// Rows in open transactions.
pub struct Uncommitted {
    ids: Ids,
    transactions: Vec<Conn>,
}

impl Uncommitted {
    pub async fn commit(self) -> Ids {
        for mut transaction in self.transactions {
            execute(&mut transaction, "COMMIT").await;
        }
        self.ids
    }
}

impl Outbox {
    pub async fn rental(server: &Mysql) -> Self {
        let db = RentalDb::on(server).await;
        db.add_members(RECIPIENTS as usize).await;
        db.execute(&format!("UPDATE member SET fcm_token = {}", token("member_id"))).await;
        Self::with_helper_tables(Database::clone(&db), Table::Rental).await
    }

    /// The outbox itself is left to `outbox-relay migrate`.
    pub async fn own(server: &Mysql) -> Self {
        let outbox = Self::with_helper_tables(Database::on(server).await, Table::Own).await;
        let tokens = format!(
            "CREATE TABLE push_tokens (id BIGINT AUTO_INCREMENT PRIMARY KEY, user_id VARCHAR(191) NOT NULL,
                 token VARCHAR(255) NULL, UNIQUE (user_id, token));
             INSERT INTO push_tokens (user_id, token) SELECT id, {} FROM {}",
            token("id"),
            series(&(1..RECIPIENTS + 1))
        );
        outbox.db.execute(&tokens).await;
        outbox
    }

    /// Its rows' topic is [`Outbox::topic`].
    pub async fn router(server: &Mysql) -> Self {
        let outbox = Self::with_helper_tables(Database::on(server).await, Table::Router).await;
        outbox.db.execute(&router_table("CHAR(36)", "JSON")).await;
        outbox
    }

    pub fn topic(&self) -> String {
        format!("outbox.event.{}", self.db.name())
    }

    async fn with_helper_tables(db: Database, table: Table) -> Self {
        let numbers: Vec<String> = (0..ROWS_PER_STATEMENT).map(|n| format!("({n})")).collect();
        db.execute(&format!(
            "CREATE TABLE numbers (n BIGINT PRIMARY KEY); INSERT INTO numbers VALUES {};
             CREATE TABLE audit (id BIGINT AUTO_INCREMENT PRIMARY KEY, entry VARCHAR(255), created_at DATETIME(6))",
            numbers.join(",")
        ))
        .await;
        Self { db, table, next_id: Cell::new(1) }
    }

    /// Adds members to the rental tables, each with a token, until there is one for each id up to `last`.
    pub async fn add_members_up_to(&self, last: u64) {
        for piece in pieces(RECIPIENTS + 1..last + 1, ROWS_PER_STATEMENT) {
            let insert = format!(
                "INSERT INTO member (member_id, name, student_id, role, fcm_token, created_at, updated_at)
                 SELECT id, 'member', CONCAT('extra ', id), 'USER', {}, {SEOUL_NOW}, {SEOUL_NOW} FROM {}",
                token("id"),
                series(&piece)
            );
            self.db.execute(&insert).await;
        }
    }

    /// Gives each recipient of the own table so many tokens in all.
    pub async fn give_devices(&self, count: u64) {
        let copies = format!("SELECT user_id, CONCAT(n, token) FROM push_tokens JOIN numbers ON n < {count} - 1");
        self.db.execute(&format!("INSERT INTO push_tokens (user_id, token) {copies}")).await;
    }

    fn next_ids(&self, count: u64) -> Ids {
        let first = self.next_id.replace(self.next_id.get() + count);
        first..first + count
    }

    /// Opens a transaction on `conn`, writes rows in it, and leaves it open.
    pub async fn begin_with(&self, conn: &mut Conn, rows: u64, shape: Shape) -> Ids {
        let ids = self.next_ids(rows);
        execute(conn, "BEGIN").await;
        for others in pieces(0..rows * shape.other_rows, ROWS_PER_STATEMENT) {
            let insert =
                format!("INSERT INTO audit (entry, created_at) SELECT SHA2(id, 384), NOW(6) FROM {}", series(&others));
            execute(conn, &insert).await;
        }
        for piece in pieces(ids.clone(), ROWS_PER_STATEMENT) {
            for statement in self.new_rows(&piece, shape) {
                execute(conn, &statement).await;
            }
        }
        ids
    }

    pub async fn write_uncommitted(&self, rows: u64, transactions: u64, shape: Shape) -> Uncommitted {
        let first = self.next_id.get();
        let mut open = Vec::new();
        for piece in pieces(0..rows, rows.div_ceil(transactions)) {
            let mut conn = self.db.conn().await;
            self.begin_with(&mut conn, piece.end - piece.start, shape).await;
            open.push(conn);
        }
        Uncommitted { ids: first..first + rows, transactions: open }
    }

    /// Commits new rows as fast as can be, and past the binlog. For a table that no sender watches yet.
    pub async fn fill(&self, rows: u64, shape: Shape) -> Ids {
        self.fill_with(self.next_ids(rows), |piece| self.new_rows(piece, shape)).await
    }

    /// Fills an empty table with a week's finished rows. The oldest hundredth is past its seven days of retention.
    pub async fn fill_finished(&self, rows: u64) -> Ids {
        let age = format!("INTERVAL IF(id <= {rows} / 100, 8, 6 * (1 - id / {rows}.00000)) * 86400 + 3600 SECOND");
        let failed = format!("id % {FAILED_EVERY} = 0");
        let (status, error) = (format!("IF({failed}, 'FAILED', 'SENT')"), format!("IF({failed}, 'UNAVAILABLE', NULL)"));
        let ids = self.next_ids(rows);
        if self.table == Table::Rental {
            // A hundred rows to a notification keep the fill short.
            self.fill_with(1..rows.div_ceil(100) + 1, |piece| vec![notifications(piece)]).await;
        }
        let insert = |piece: &Ids| {
            let (series, recipient) = (series(piece), recipient());
            vec![match self.table {
                Table::Rental => {
                    let time = format!("{SEOUL_NOW} - {age}");
                    format!(
                        "INSERT INTO {RENTAL_COLUMNS}
                         SELECT id, (id + 99) DIV 100, {recipient}, {status}, 0, {time}, {error}, {time}, {time} FROM {series}"
                    )
                }
                Table::Router => unreachable!("that table keeps no finished row"),
                Table::Own => {
                    let (time, payload) = (format!("NOW(6) - {age}"), payload(0));
                    format!(
                        "INSERT INTO outbox (id, kind, recipient, payload, status, last_error, next_retry_at, created_at, updated_at)
                         SELECT id, 'MONEY_RECEIVED', {recipient}, {payload}, {status}, {error}, {time}, {time}, {time} FROM {series}"
                    )
                }
            }]
        };
        self.fill_with(ids, insert).await
    }

    async fn fill_with(&self, ids: Ids, statements: impl Fn(&Ids) -> Vec<String>) -> Ids {
        let write = async |half: Ids| {
            let mut conn = self.db.conn().await;
            execute(&mut conn, "SET sql_log_bin = 0, foreign_key_checks = 0").await;
            for statement in pieces(half, ROWS_PER_STATEMENT).flat_map(|piece| statements(&piece)) {
                execute(&mut conn, &statement).await;
            }
        };
        join_all(pieces(ids.clone(), (ids.end - ids.start).div_ceil(2)).map(write)).await;
        ids
    }

    fn new_rows(&self, ids: &Ids, shape: Shape) -> Vec<String> {
        let (series, recipient) = (series(ids), recipient());
        match self.table {
            Table::Rental => {
                let age = match shape.age {
                    Age::New => "0",
                    Age::Overdue => "60000000 + CRC32(id) % 180000000",
                    Age::Expired => "660000000",
                };
                let recipient = if shape.has_own_recipient { "id" } else { &recipient };
                let time = format!("{SEOUL_NOW} - INTERVAL {age} MICROSECOND");
                let insert = format!(
                    "INSERT INTO {RENTAL_COLUMNS} SELECT id, id, {recipient}, 'PENDING', 0,
                     {time} + INTERVAL 60 SECOND, NULL, {time}, {time} FROM {series}"
                );
                vec![notifications(ids), insert]
            }
            Table::Router => {
                let key = shape.keys.map_or("id".to_owned(), |keys| format!("CONCAT('{keys}-', id % {keys})"));
                vec![format!(
                    "INSERT INTO outbox (id, aggregatetype, aggregateid, type, payload)
                     SELECT {}, DATABASE(), {key}, 'MoneyReceived', {} FROM {series}",
                    uuid("id"),
                    payload(shape.padding)
                )]
            }
            Table::Own => {
                let null = || "NULL".to_owned();
                let key = shape.keys.map_or_else(null, |keys| format!("CONCAT('account-{keys}-', id % {keys})"));
                let destination = shape.destinations.map_or_else(
                    || "''".to_owned(),
                    |count| {
                        let names: String = (0..count).map(|number| format!(", '{}'", webhook_name(number))).collect();
                        format!("ELT(id % {count} + 1{names})")
                    },
                );
                let deliver_at =
                    shape.deliver_in_seconds.map_or_else(null, |wait| format!("NOW(6) + INTERVAL {wait} SECOND"));
                let headers = if shape.has_headers { HEADERS } else { "NULL" };
                vec![format!(
                    "INSERT INTO outbox (id, kind, recipient, payload, ordering_key, destination, deliver_at, headers)
                     SELECT id, 'MONEY_RECEIVED', {recipient}, {}, {key}, {destination}, {deliver_at}, {headers}
                     FROM {series}",
                    payload(shape.padding)
                )]
            }
        }
    }

    fn names(&self) -> (&'static str, &'static str, &'static str) {
        match self.table {
            Table::Rental => ("notification_push_outbox", "notification_push_outbox_id", "delivery_status"),
            Table::Own | Table::Router => ("outbox", "id", "status"),
        }
    }

    /// One statement, so one moment's view. It reads along the primary key, only where there are `ids`.
    pub async fn unsent_among(&self, ids: &[u64]) -> Vec<u64> {
        if self.table == Table::Router {
            return self.still_there(ids).await;
        }
        let (table, id, status) = self.names();
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        let runs = ids.chunk_by(|a, b| a + 1 == *b);
        let ranges: String =
            runs.map(|run| format!(" OR {id} BETWEEN {} AND {}", run[0], run[run.len() - 1])).collect();
        let select =
            format!("SELECT {id} FROM {table} FORCE INDEX (PRIMARY) WHERE {status} <> 'SENT' AND (FALSE{ranges})");
        self.db.query(&select).await
    }

    /// Many rows are found sooner by reading the table, which should be empty.
    async fn still_there(&self, ids: &[u64]) -> Vec<u64> {
        let few = || ids.iter().map(|id| format!(", {}", uuid(&id.to_string()))).collect::<String>();
        let condition = if ids.len() > 100 { "TRUE".to_owned() } else { format!("id IN (''{})", few()) };
        self.db.query(&format!("SELECT payload->>'$.transfer_id' FROM outbox WHERE {condition}")).await
    }

    pub async fn first_pending_from(&self, first: u64) -> Option<u64> {
        let (table, id, status) = self.names();
        let select = format!(
            "SELECT {id} FROM {table} FORCE INDEX (PRIMARY) WHERE {id} >= {first} AND {status} = 'PENDING'
             ORDER BY {id} LIMIT 1"
        );
        self.db.query(&select).await.pop()
    }

    /// Checks that just these rows, given in order, have this status and an error that starts with `cause`.
    pub async fn assert_ended(&self, ids: &[u64], end: &str, cause: &str) {
        let (table, id, status) = self.names();
        let select =
            format!("SELECT {id} FROM {table} WHERE {status} = '{end}' AND last_error LIKE '{cause}%' ORDER BY {id}");
        let ended: Vec<u64> = self.db.query(&select).await;
        assert!(ended == ids, "{} rows are {end} with {cause}, and not the {} expected", ended.len(), ids.len());
    }

    pub async fn count(&self, ids: &Ids) -> u64 {
        let (table, id, _) = self.names();
        self.db.value(&format!("SELECT COUNT(*) FROM {table} WHERE {id} >= {} AND {id} < {}", ids.start, ids.end)).await
    }
}

pub fn router_table(id_type: &str, payload_type: &str) -> String {
    format!(
        "CREATE TABLE outbox (id {id_type} NOT NULL PRIMARY KEY, aggregatetype VARCHAR(255) NOT NULL,
             aggregateid VARCHAR(255) NOT NULL, type VARCHAR(255) NOT NULL, payload {payload_type} NULL)"
    )
}

/// As long as a UUID, and as random.
fn uuid(number: &str) -> String {
    format!("LEFT(SHA2({number}, 256), 36)")
}

/// The first is the one that `webhook.toml` has.
pub fn webhook_name(number: u64) -> String {
    if number == 0 { "default".into() } else { format!("hook{number}") }
}

pub async fn execute(conn: &mut Conn, sql: &str) {
    conn.query_drop(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
}

fn pieces(ids: Ids, size: u64) -> impl Iterator<Item = Ids> {
    ids.clone().step_by(size as usize).map(move |first| first..ids.end.min(first + size))
}

/// A derived table with the column `id`, of at most [`ROWS_PER_STATEMENT`] rows.
fn series(ids: &Ids) -> String {
    format!("(SELECT {} + n AS id FROM numbers WHERE n < {}) series", ids.start, ids.end - ids.start)
}

/// Neighbouring rows go to recipients who are far apart.
fn recipient() -> String {
    format!("id * 7919 % {RECIPIENTS} + 1")
}

fn token(id_column: &str) -> String {
    format!("RPAD(CONCAT({id_column}, ':'), {TOKEN_LENGTH}, SHA2({id_column}, 512))")
}

fn notifications(ids: &Ids) -> String {
    format!(
        "INSERT INTO notifications (notification_id, member_id, type, format_values, is_read, created_at)
         SELECT id, {}, ELT(id % 3 + 1, 'ADMIN_RENTAL_APPLY', 'USER_RENTAL_APPROVED', 'USER_RETURN_COMPLETED'),
                CONCAT(IF(id % 3 = 0, 'member 1,20260001,14:30,', ''), '보조 배터리 ', id % 100), 0, {SEOUL_NOW}
         FROM {}",
        recipient(),
        series(ids)
    )
}

fn payload(padding: usize) -> String {
    format!(
        "JSON_OBJECT('transfer_id', id, 'sender', CONCAT('account ', id % 997), 'amount', '15,000 KRW', 'memo', REPEAT('x', {padding}))"
    )
}
