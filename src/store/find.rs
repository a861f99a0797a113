//! Finds rows by status, age and cause. It locks nothing, and goes along whichever index makes that cheapest.

use std::{cmp::Reverse, sync::Arc};

use super::{
    Error, Pool, Result, Store,
    keyset::{Position, SortedIndex},
    sql::{Cells, id_literal, literal},
    table::Table,
    time_column::TimeColumn,
};
use crate::{
    config::Config,
    row::{Cause, Row, RowId, Status, Time},
};

/// Counting stops here. Fewer rows than this are also few enough to sort without an index.
pub const COUNT_LIMIT: u64 = 100_000;

/// A row's age runs from its creation, or from its `deliver_at` if that is later.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub cause: Option<Cause>,
    pub before: Option<Time>,
    pub since: Option<Time>,
}

/// The rows of one status that meet a condition, read page by page.
pub struct Walk {
    pub status: Status,
    pub(super) condition: String,
    /// `None` is the primary key, and then the order is that of the ids.
    index: Option<SortedIndex>,
    /// By `created_at`.
    after: Option<Position>,
    is_finished: bool,
}

impl Walk {
    pub(super) fn new(status: Status, condition: String, index: Option<SortedIndex>) -> Self {
        Self { status, condition, index, after: None, is_finished: false }
    }

    /// The due index narrows the rows down to one status, but leaves the sorting to the server.
    pub(super) fn along_due_index(status: Status, condition: String, table: &Table) -> Self {
        Self::new(status, condition, Some(SortedIndex { tail: Vec::new(), ..table.due_index.clone() }))
    }

    /// The part of a SELECT after FROM, without the order.
    pub(super) fn rows(&self, table: &Table) -> String {
        let Table { name, id, created_at, .. } = table;
        let place = match (&self.after, &self.index) {
            (None, _) => "TRUE".to_owned(),
            (Some(last), None) => format!("{id} > {}", id_literal(&last.id)),
            (Some(last), Some(index)) => index.after(&created_at.name, id, last),
        };
        let index = self.index.as_ref().map_or("PRIMARY", |index| &index.name);
        format!("{name} FORCE INDEX ({index}) WHERE {} AND {place}", self.condition)
    }

    /// The index's tail follows `columns`.
    fn select(&self, table: &Table, columns: &str, direction: &str, limit: usize) -> String {
        let (tail, order) = match &self.index {
            Some(index) => (index.tail_columns(), index.order(&table.created_at.name, &table.id, direction)),
            None => (String::new(), format!("{} {direction}", table.id)),
        };
        format!("SELECT {columns}{tail} FROM {} ORDER BY {order} LIMIT {limit}", self.rows(table))
    }
}

impl Table {
    fn failed_and_expired_share_a_word(&self) -> bool {
        self.statuses.failed.eq_ignore_ascii_case(&self.statuses.expired)
    }

    /// As [`Cause::of`].
    fn has_cause(&self, cause: Cause) -> String {
        format!("(SUBSTRING_INDEX(SUBSTRING_INDEX({}, ':', 1), ' ', 1) <=> '{cause}')", self.last_error)
    }

    /// No index has `deliver_at`, and there are too many sent rows to read them all.
    fn age_by_deliver_at(&self, status: Status) -> Option<&TimeColumn> {
        self.deliver_at.as_ref().filter(|_| status != Status::Sent)
    }

    /// Along an index that starts with the status.
    fn walk_within(&self, status: Status, filter: &Filter) -> Walk {
        match self.purge_index_has_status {
            true => Walk::new(status, self.matches(status, filter), self.purge_index.clone()),
            false => Walk::along_due_index(status, self.matches(status, filter), self),
        }
    }

    pub(super) fn matches(&self, status: Status, filter: &Filter) -> String {
        let created_at = &self.created_at;
        let mut parts = vec![self.is(status)];
        if self.failed_and_expired_share_a_word() && matches!(status, Status::Failed | Status::Expired) {
            parts.push(format!("{} = {}", self.has_cause(Cause::Expired), status == Status::Expired));
        }
        parts.extend(filter.cause.map(|cause| self.has_cause(cause)));
        if let Some(time) = filter.before {
            parts.push(format!("{created_at} < {}", created_at.literal(time)));
            parts.extend(self.deliver_at.iter().map(|at| format!("({at} IS NULL OR {at} < {})", at.literal(time))));
        }
        if let Some(time) = filter.since {
            let created = format!("{created_at} >= {}", created_at.literal(time));
            parts.push(match self.age_by_deliver_at(status) {
                Some(at) => format!("({created} OR {at} >= {})", at.literal(time)),
                None => created,
            });
        }
        parts.join(" AND ")
    }

    /// As [`Table::read_row`], but it tells EXPIRED from FAILED where the table has one word for both.
    pub(super) fn read_found(&self, cells: &mut Cells, now: Time) -> Result<Row> {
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
            Error::Unfit(format!("{text:?} is no value of {}; write an id as `outbox-relay list` shows it", table.id))
        })
    }

    pub async fn find(&self, id: &RowId) -> Result<Option<Row>> {
        let table = self.table();
        let sql = format!("SELECT {} FROM {} WHERE {} = {}", table.row_columns(), table.name, table.id, id_literal(id));
        let found = self.pool.session().await?.rows(&sql).await?.pop();
        found.map(|mut cells| table.read_found(&mut cells, self.now())).transpose()
    }

    /// At most [`COUNT_LIMIT`].
    pub async fn count(&self, status: Status) -> Result<u64> {
        let table = self.table();
        let rows = format!("{} WHERE {}", table.by_due_time(), table.matches(status, &Filter::default()));
        let sql = format!("SELECT COUNT(*) FROM (SELECT 1 FROM {rows} LIMIT {COUNT_LIMIT}) counted");
        Ok(self.pool.session().await?.patient().row(&sql).await?.number().unwrap_or(0))
    }

    /// The ids of up to `limit` rows, oldest first. It reads no row of another status.
    pub async fn oldest(&self, status: Status, filter: &Filter, limit: usize) -> Result<Vec<RowId>> {
        self.next_ids(&mut self.table().walk_within(status, filter), limit).await
    }

    /// For the newest rows. Going by age alone soon finds those of a common status, if the filter lets it stop.
    async fn walk_back(&self, status: Status, filter: &Filter) -> Result<Walk> {
        let table = self.table();
        let may_read_all = filter.since.is_some() && table.age_by_deliver_at(status).is_some();
        if table.purge_index_has_status || may_read_all || self.count(status).await? < COUNT_LIMIT {
            return Ok(table.walk_within(status, filter));
        }
        Ok(Walk::new(status, table.matches(status, filter), table.purge_index.clone()))
    }

    /// The next rows, oldest first. Empty at the end.
    pub async fn next_ids(&self, walk: &mut Walk, limit: usize) -> Result<Vec<RowId>> {
        if walk.is_finished {
            return Ok(Vec::new());
        }
        let table = self.table();
        let sql = walk.select(&table, &format!("{}, {}", table.created_at, table.id), "ASC", limit);
        let mut ids = Vec::new();
        let read = |row| {
            let mut cells = Cells::from(row);
            let (created_at, id) = (cells.bytes(), table.read_id(&mut cells));
            let tail = walk.index.as_ref().map(|index| index.read_tail(&mut cells)).unwrap_or_default();
            walk.after = id.clone().ok().map(|id| Position { first: created_at.map(literal), tail, id });
            ids.push(id);
        };
        self.pool.session().await?.patient().each_row(&sql, read).await?;
        let ids = ids.into_iter().collect::<Result<Vec<_>>>()?;
        walk.is_finished = ids.len() < limit;
        Ok(ids)
    }

    /// Newest first.
    pub async fn newest(&self, statuses: &[Status], filter: &Filter, limit: usize) -> Result<Vec<Row>> {
        let (table, mut rows) = (self.table(), Vec::new());
        for status in Status::ALL.into_iter().filter(|status| statuses.contains(status)) {
            let sql = self.walk_back(status, filter).await?.select(&table, &table.row_columns(), "DESC", limit);
            for mut cells in self.pool.session().await?.patient().rows(&sql).await? {
                rows.push(table.read_found(&mut cells, self.now())?);
            }
            rows.sort_by_cached_key(|row| Reverse((row.created_at, row.id.clone())));
            // A row may have moved from one status to the next between two reads.
            rows.dedup_by(|later, earlier| later.id == earlier.id);
            rows.truncate(limit);
        }
        Ok(rows)
    }
}
