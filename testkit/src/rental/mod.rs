//! The rental service's tables, and what its monolith writes to them.

mod push;
mod row;

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use chrono::{NaiveDateTime, SubsecRound, Utc};
use mysql_async::{TxOpts, Value};

use crate::{Database, Mysql, Wait};
pub use push::Push;
use push::insert_rows;
pub use row::{OutboxRow, Status};

const SCHEMA: &str = include_str!("../../rental-schema.sql");

const RELAY_GRANTS: [&str; 3] = [
    "SELECT, UPDATE, DELETE ON notification_push_outbox",
    "SELECT ON notifications",
    "SELECT (member_id, fcm_token), UPDATE (fcm_token) ON member",
];

const ROWS_PER_STATEMENT: usize = 2000;

/// The time as the rental tables hold it.
pub fn seoul_now() -> NaiveDateTime {
    Utc::now().with_timezone(&chrono_tz::Asia::Seoul).naive_local().trunc_subsecs(6)
}

/// A [`Database`] with the rental tables, whose user has only the grants that the relay documents.
#[derive(Clone)]
pub struct RentalDb(Database);

impl Deref for RentalDb {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.0
    }
}

impl RentalDb {
    /// On the shared server.
    pub async fn new() -> Self {
        Self::on(&Mysql::shared().await).await
    }

    pub async fn on(server: &Mysql) -> Self {
        Self::create(server, None).await
    }

    /// Empty tables on another server under the same names, so that one URL fits both.
    pub async fn twin_on(&self, server: &Mysql) -> Self {
        Self::create(server, Some(self.name())).await
    }

    /// This database as a replica on `server` holds it. Creates nothing.
    pub fn replicated_on(&self, server: &Mysql) -> Self {
        Self(self.0.replicated_on(server))
    }

    async fn create(server: &Mysql, name: Option<&str>) -> Self {
        let database = Database::without_grants(server, name).await;
        database.execute(SCHEMA).await;
        for privileges in RELAY_GRANTS {
            database.grant(privileges).await;
        }
        database.grant_replication().await;
        Self(database)
    }

    /// Adds a member with a token (or `None`) and returns the member's id.
    pub async fn add_member(&self, token: impl Into<Option<&str>>) -> u64 {
        self.insert_members(vec![token.into().into()]).await[0]
    }

    /// Adds members whose tokens are `token-1` to `token-{count}`, and returns their ids in that order.
    pub async fn add_members(&self, count: usize) -> Vec<u64> {
        let tokens: Vec<Value> = (1..=count).map(|n| format!("token-{n}").into()).collect();
        let mut ids = Vec::new();
        for chunk in tokens.chunks(ROWS_PER_STATEMENT) {
            ids.extend(self.insert_members(chunk.to_vec()).await);
        }
        ids
    }

    async fn insert_members(&self, tokens: Vec<Value>) -> Vec<u64> {
        static STUDENTS: AtomicU64 = AtomicU64::new(1);
        let now = seoul_now();
        let member = |token| {
            let student = STUDENTS.fetch_add(1, Ordering::Relaxed);
            let name = format!("member {student}");
            [name.into(), student.into(), "USER".into(), token, now.into(), now.into()]
        };
        let target = "member (name, student_id, role, fcm_token, created_at, updated_at)";
        let members = tokens.into_iter().map(member).collect();
        insert_rows(&mut self.pooled().await, target, members).await.expect("add members")
    }

    pub async fn token_of(&self, member: u64) -> Option<String> {
        self.value(&format!("SELECT fcm_token FROM member WHERE member_id = {member}")).await
    }

    pub async fn set_token(&self, member: u64, token: impl Into<Option<&str>>) {
        let token = Value::from(token.into()).as_sql(false);
        self.execute(&format!("UPDATE member SET fcm_token = {token} WHERE member_id = {member}")).await;
    }

    /// Commits an ordinary new push to `member` and returns its outbox id.
    pub async fn push(&self, member: u64) -> u64 {
        self.commit(Push::to(member)).await
    }

    /// Commits a push and returns its (first) outbox id.
    pub async fn commit(&self, push: Push) -> u64 {
        self.commit_all(&[push]).await[0]
    }

    /// Commits pushes in one transaction and returns their outbox ids.
    pub async fn commit_all(&self, pushes: &[Push]) -> Vec<u64> {
        let mut conn = self.pooled().await;
        let commit = async {
            let mut transaction = conn.start_transaction(TxOpts::new()).await?;
            let ids = Push::write_all(pushes, &mut transaction).await?;
            transaction.commit().await.map(|()| ids)
        };
        commit.await.expect("commit pushes")
    }

    /// Commits `count` pushes, a few thousand to a transaction, and returns their outbox ids:
    /// `bulk_insert(100_000, |n| Push::to(members[n % members.len()]))`.
    pub async fn bulk_insert(&self, count: usize, mut push: impl FnMut(usize) -> Push) -> Vec<u64> {
        let mut ids = Vec::with_capacity(count);
        for first in (0..count).step_by(ROWS_PER_STATEMENT) {
            let end = count.min(first + ROWS_PER_STATEMENT);
            let pushes: Vec<Push> = (first..end).map(&mut push).collect();
            ids.extend(self.commit_all(&pushes).await);
        }
        ids
    }

    /// `None` if there is no such row.
    pub async fn find_row(&self, id: u64) -> Option<OutboxRow> {
        self.rows_where(&format!("notification_push_outbox_id = {id}")).await.pop()
    }

    pub async fn row(&self, id: u64) -> OutboxRow {
        self.find_row(id).await.unwrap_or_else(|| panic!("there is no outbox row {id}"))
    }

    /// The whole outbox, by id.
    pub async fn rows(&self) -> Vec<OutboxRow> {
        self.rows_where("TRUE").await
    }

    pub async fn rows_where(&self, condition: &str) -> Vec<OutboxRow> {
        let columns = OutboxRow::COLUMNS;
        let sql = format!("SELECT {columns} FROM notification_push_outbox WHERE {condition} ORDER BY 1");
        self.query(&sql).await.into_iter().map(OutboxRow::from_columns).collect()
    }

    pub async fn count(&self, status: Status) -> u64 {
        let sql = format!("SELECT COUNT(*) FROM notification_push_outbox WHERE delivery_status = '{status}'");
        self.value(&sql).await
    }

    /// Waits until the row satisfies `condition`, and returns it.
    pub async fn wait_for_row(&self, id: u64, description: &str, condition: impl Fn(&OutboxRow) -> bool) -> OutboxRow {
        let mut wait = Wait::default();
        loop {
            let row = self.row(id).await;
            if condition(&row) {
                return row;
            }
            wait.pause(format!("{description}; last seen: {row:?}")).await;
        }
    }

    /// Waits until the row is no longer PENDING, and fails at once if it ended otherwise than in `status`.
    pub async fn wait_for_status(&self, id: u64, status: Status) -> OutboxRow {
        let description = format!("row {id} is {status}");
        let row = self.wait_for_row(id, &description, |row| {
            row.status == status || (status != Status::Pending && row.status != Status::Pending)
        });
        let row = row.await;
        assert_eq!(row.status, status, "the row ended otherwise: {row:?}");
        row
    }

    pub async fn wait_until_none_pending(&self) {
        let mut wait = Wait::default();
        while let pending @ 1.. = self.count(Status::Pending).await {
            wait.pause(format!("no row is PENDING; {pending} are")).await;
        }
    }
}
