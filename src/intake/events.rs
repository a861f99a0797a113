//! Reads new rows' ids, and nothing else, out of binlog events. What it cannot read makes the poller look.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use mysql_async::{
    BinlogStream,
    binlog::{
        EventType,
        events::{Event, EventData, RowsEventData, TableMapEvent},
        value::BinlogValue,
    },
};

use super::Router;
use crate::{
    dispatch::Hint,
    row::{RowId, Time, between},
    store::IdLayout,
};

const MARIADB_GTID: u8 = 162;
/// The compressed forms of a query and of the two kinds of insert.
const MARIADB_COMPRESSED: [u8; 3] = [165, 166, 169];

pub struct Reader<'a> {
    router: &'a Router,
    /// The outbox's number in the stream. An ALTER or a swap gives it a new one.
    table_id: Option<u64>,
    committed_at: Time,
    /// Of the transaction under way.
    has_read_ids: bool,
}

impl<'a> Reader<'a> {
    pub fn new(router: &'a Router) -> Self {
        Self { router, table_id: None, committed_at: router.context.store.now(), has_read_ids: false }
    }

    /// Returns whether the event came from the log itself, as a heartbeat does not.
    pub async fn read(&mut self, event: &Event, stream: &BinlogStream) -> bool {
        use EventType::*;
        let context = &self.router.context;
        let header = event.header();
        match header.event_type() {
            Ok(HEARTBEAT_EVENT) => {
                context.metrics.heard_from_binlog(Duration::ZERO);
                return false;
            }
            Ok(WRITE_ROWS_EVENT | WRITE_ROWS_EVENT_V1) => self.read_insert(event, stream).await,
            Ok(GTID_EVENT | ANONYMOUS_GTID_EVENT | GTID_TAGGED_LOG_EVENT) => self.begin_transaction(event),
            Ok(QUERY_EVENT | EXECUTE_LOAD_QUERY_EVENT | INCIDENT_EVENT) => self.read_statement(event),
            Ok(XID_EVENT) => self.note_lag(),
            _ if header.event_type_raw() == MARIADB_GTID => self.begin_transaction(event),
            _ if MARIADB_COMPRESSED.contains(&header.event_type_raw()) => self.router.ring(),
            _ => {}
        }
        // The server makes up the events that open a stream, and gives them no position.
        header.log_pos() != 0
    }

    fn begin_transaction(&mut self, event: &Event) {
        let micros = match event.read_data() {
            Ok(Some(EventData::GtidEvent(gtid))) => gtid.immediate_commit_timestamp(),
            Ok(Some(EventData::AnonymousGtidEvent(gtid))) => gtid.0.immediate_commit_timestamp(),
            _ => 0,
        };
        // MariaDB gives the second only. Its end is taken, so that a stream that keeps up shows no lag.
        let micros = if micros == 0 { (u64::from(event.header().timestamp()) + 1) * 1_000_000 } else { micros };
        let now = self.router.context.store.now();
        self.committed_at = Time::from_timestamp_micros(micros as i64).map_or(now, |time| time.min(now));
        self.has_read_ids = false;
        self.note_lag();
    }

    fn note_lag(&self) {
        let context = &self.router.context;
        context.metrics.heard_from_binlog(between(self.committed_at, context.store.now()));
    }

    /// Any other statement may have added rows: an INSERT logged as text, an XA COMMIT, a table being swapped in.
    fn read_statement(&self, event: &Event) {
        match event.read_data() {
            Ok(Some(EventData::QueryEvent(query))) if is_transaction_control(query.query_raw()) => {}
            _ => self.router.ring(),
        }
    }

    async fn read_insert(&mut self, event: &Event, stream: &BinlogStream) {
        let store = &self.router.context.store;
        let Ok(Some(EventData::RowsEvent(rows))) = event.read_data() else { return self.router.ring() };
        let Some(table) = stream.get_tme(rows.table_id()) else { return self.router.ring() };
        if !store.is_outbox(table.database_name_raw(), table.table_name_raw()) {
            return;
        }
        if self.table_id != Some(rows.table_id()) {
            // If this fails, the old layout gives wrong ids at worst, and the sweep makes up for those.
            if store.reinspect().await.is_err() || self.table_id.is_some() {
                self.router.sweep();
            }
            self.table_id = Some(rows.table_id());
        }
        // The rest of a large transaction is left to a sweep, so that it pushes no other row's id out of the queue.
        if self.has_read_ids && self.router.is_crowded() {
            return self.router.sweep();
        }
        // The decoder can panic on a column type that it does not know.
        match catch_unwind(AssertUnwindSafe(|| ids(&rows, table, store.id_layout()))) {
            Ok(Some(ids)) => {
                self.has_read_ids = true;
                self.router.hint(ids.into_iter().map(|id| Hint::committed(id, self.committed_at)).collect());
            }
            _ => self.router.ring(),
        }
    }
}

/// The server logs these in its own spelling. Some ORMs set a savepoint in nearly every transaction.
fn is_transaction_control(statement: &[u8]) -> bool {
    matches!(statement, b"BEGIN" | b"COMMIT")
        || statement.starts_with(b"SAVEPOINT ")
        || statement.starts_with(b"ROLLBACK TO ")
}

fn ids(rows: &RowsEventData<'_>, table: &TableMapEvent<'_>, layout: IdLayout) -> Option<Vec<RowId>> {
    // With more columns the id is still in place: MariaDB logs hidden ones at the end.
    let present = rows.columns_after_image().filter(|_| table.columns_count() >= layout.column_count as u64)?;
    // A minimal row image leaves columns out and shifts the rest.
    let position = present.get(layout.position)?.then(|| present[..layout.position].count_ones())?;
    let id_of = |row: Option<mysql_async::binlog::row::BinlogRow>| match row?.as_ref(position)? {
        BinlogValue::Value(value) => layout.id_type.read_binlog(value),
        _ => None,
    };
    rows.rows(table).map(|images| id_of(images.ok()?.1)).collect()
}
