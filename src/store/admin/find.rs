//! Reads rows for an operator or a purge: one by its id, or many page by page. It locks nothing.

use std::sync::Arc;

use crate::{
    config::Config,
    problem::problem,
    row::{Cause, Row, RowId, Status, Time},
    store::{
        Error, Filter, Pool, Result, Store,
        sql::{Cells, id_literal, literal},
        table::{
            Table,
            keyset::{Direction, Position, SortedIndex},
        },
    },
};

/// Counting stops here.
pub const COUNT_LIMIT: u64 = 100_000;

/// The rows that meet a condition, read page by page.
pub struct RowScan {
    pub status: Status,
    pub(in crate::store) condition: String,
    /// `None` is the primary key, and then the order is that of the ids.
    index: Option<SortedIndex>,
    pub(in crate::store) direction: Direction,
    /// By `created_at`.
    after: Option<Position>,
    pub(in crate::store) is_finished: bool,
}

/// A row of a [`RowScan`].
pub(in crate::store) struct ScannedRow {
    pub created_at: Time,
    pub id: RowId,
    pub is_wanted: bool,
}

impl RowScan {
    /// Oldest first.
    pub(in crate::store) fn new(status: Status, condition: String, index: Option<SortedIndex>) -> Self {
        Self { status, condition, index, direction: Direction::Ascending, after: None, is_finished: false }
    }

    /// The due index narrows the rows down to one status, but leaves the sorting to the server.
    pub(in crate::store) fn along_due_index(status: Status, condition: String, table: &Table) -> Self {
        Self::new(status, condition, Some(SortedIndex { tail: Vec::new(), ..table.due_index.clone() }))
    }

    pub(in crate::store) fn goes_by_age(&self) -> bool {
        self.index.is_some()
    }

    /// The part of a SELECT after FROM, without the order.
    pub(in crate::store) fn rows(&self, table: &Table) -> String {
        let Table { name, id, created_at, .. } = table;
        let place = match (&self.after, &self.index) {
            (None, _) => "TRUE".to_owned(),
            (Some(last), None) => self.direction.id_after(id, &last.id),
            (Some(last), Some(index)) => index.after(&created_at.name, id, last, self.direction),
        };
        let index = self.index.as_ref().map_or("PRIMARY", |index| &index.name);
        format!("{name} FORCE INDEX ({index}) WHERE {} AND {place}", self.condition)
    }

    /// The index's tail follows `columns`.
    fn select(&self, table: &Table, columns: &str, limit: usize) -> String {
        let (tail, order) = match &self.index {
            Some(index) => (index.tail_columns(), index.order(&table.created_at.name, &table.id, self.direction)),
            None => (String::new(), format!("{} {}", table.id, self.direction.keyword())),
        };
        format!("SELECT {columns}{tail} FROM {} ORDER BY {order} LIMIT {limit}", self.rows(table))
    }
}

impl Table {
    /// As [`Table::read_row`], but it tells EXPIRED from FAILED where the table has one word for both.
    pub(in crate::store) fn read_found(&self, cells: &mut Cells, now: Time) -> Result<Row> {
        let mut row = self.read_row(cells, now)?;
        let has_expired = row.status == Some(Status::Failed) && row.cause() == Some(Cause::Expired);
        if has_expired && self.failed_and_expired_share_a_word() {
            row.status = Some(Status::Expired);
        }
        Ok(row)
    }
}

impl Store {
    /// Leaves the configured statements out, so that it works while they are broken or not granted.
    pub async fn open_table(pool: Arc<Pool>, config: &Config) -> Result<Self> {
        let mut config = config.clone();
        config.message.load = Some("SELECT 0 AS id FROM DUAL WHERE FALSE AND 0 IN (:ids)".to_owned());
        Self::open_for_loading(pool, &config).await
    }

    /// Leaves out the statement that clears tokens, which a user who only reads may not run.
    pub async fn open_for_loading(pool: Arc<Pool>, config: &Config) -> Result<Self> {
        Self::open(pool, &Config { fcm: None, ..config.clone() }).await
    }

    pub fn parse_id(&self, text: &str) -> Result<RowId> {
        let table = self.table();
        table.id_type.parse(text).ok_or_else(|| {
            Error::from(problem!("{text:?} is no value of {}", table.id; "write an id as `outbox-relay list` shows it"))
        })
    }

    pub async fn find(&self, id: &RowId) -> Result<Option<Row>> {
        let table = self.table();
        Ok(self.read_rows(&format!("{} WHERE {} = {}", table.name, table.id, id_literal(id))).await?.pop())
    }

    /// `rows` is the part of a SELECT after FROM.
    pub(in crate::store) async fn read_rows(&self, rows: &str) -> Result<Vec<Row>> {
        let table = self.table();
        let found = self.pool.session().await?.rows(&format!("SELECT {} FROM {rows}", table.row_columns())).await?;
        found.into_iter().map(|mut cells| table.read_found(&mut cells, self.now())).collect()
    }

    /// At most [`COUNT_LIMIT`].
    pub async fn count(&self, status: Status) -> Result<u64> {
        self.count_up_to(&self.table().matches(status, &Filter::default()), COUNT_LIMIT).await
    }

    /// `condition` must name one status.
    pub(in crate::store) async fn count_up_to(&self, condition: &str, limit: u64) -> Result<u64> {
        let rows = format!("{} WHERE {condition}", self.table().by_due_time());
        let sql = format!("SELECT COUNT(*) FROM (SELECT 1 FROM {rows} LIMIT {limit}) counted");
        Ok(self.pool.session().await?.with_long_timeout().row(&sql).await?.number().unwrap_or(0))
    }

    /// Empty at the end.
    pub async fn next_ids(&self, scan: &mut RowScan, limit: usize) -> Result<Vec<RowId>> {
        Ok(self.next_page(scan, "TRUE", limit).await?.into_iter().map(|row| row.id).collect())
    }

    /// Says for each row whether it meets the condition `is_wanted`. In a WHERE, that could read any number of rows.
    pub(in crate::store) async fn next_page(
        &self,
        scan: &mut RowScan,
        is_wanted: &str,
        limit: usize,
    ) -> Result<Vec<ScannedRow>> {
        if scan.is_finished {
            return Ok(Vec::new());
        }
        let (table, now) = (self.table(), self.now());
        let sql = scan.select(&table, &format!("{is_wanted}, {0}, {0}, {1}", table.created_at, table.id), limit);
        let mut page = Vec::new();
        let read = |row| {
            let mut cells = Cells::from(row);
            let is_wanted = cells.flag();
            let created_at = cells.wall().map_or(now, |wall| table.created_at.past(wall, now));
            let (first, id) = (cells.bytes(), table.read_id(&mut cells));
            if page.len() + 1 == limit {
                let tail = scan.index.as_ref().map(|index| index.read_tail(&mut cells)).unwrap_or_default();
                scan.after = id.clone().ok().map(|id| Position { first: first.map(literal), tail, id });
            }
            page.push(id.map(|id| ScannedRow { created_at, id, is_wanted }));
        };
        self.pool.session().await?.with_long_timeout().each_row(&sql, read).await?;
        scan.is_finished = page.len() < limit;
        page.into_iter().collect()
    }
}
