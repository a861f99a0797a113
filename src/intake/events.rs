//! Reads new rows' ids, and nothing else, out of binlog events. What it cannot read makes the poller look.

use std::time::{Duration, Instant};

use mysql_async::{
    BinlogStream,
    binlog::{
        EventType,
        events::{Event, EventData},
    },
};

use super::Router;
use crate::{
    dispatch::{Context, Hint, Missed},
    row::{Time, between},
    store::{InsertedIds, KEEP_THE_ROWS},
};

const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const MARIADB_GTID: u8 = 162;
/// The compressed forms of a query and of the two kinds of insert.
const MARIADB_COMPRESSED: [u8; 3] = [165, 166, 169];

pub struct Reader<'a> {
    router: &'a Router,
    /// The outbox's number in the stream. An ALTER or a swap gives it a new one.
    table_id: Option<u64>,
    committed_at: Time,
    /// Of the transaction under way.
    inserted: InsertedIds,
    /// When rows that vanish were last logged.
    reported_at: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub fn new(router: &'a Router) -> Self {
        Self {
            router,
            table_id: None,
            committed_at: router.context.store.now(),
            inserted: InsertedIds::default(),
            reported_at: None,
        }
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
            Ok(DELETE_ROWS_EVENT | DELETE_ROWS_EVENT_V1) if !self.inserted.is_empty() => {
                self.read_delete(event, stream)
            }
            Ok(GTID_EVENT | ANONYMOUS_GTID_EVENT | GTID_TAGGED_LOG_EVENT) => self.begin_transaction(event),
            Ok(QUERY_EVENT | EXECUTE_LOAD_QUERY_EVENT | INCIDENT_EVENT) => self.read_statement(event),
            Ok(XID_EVENT) => self.note_lag(),
            _ if header.event_type_raw() == MARIADB_GTID => self.begin_transaction(event),
            _ if MARIADB_COMPRESSED.contains(&header.event_type_raw()) => self.router.poll_soon(),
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
        self.inserted = InsertedIds::default();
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
            _ => self.router.poll_soon(),
        }
    }

    async fn read_insert(&mut self, event: &Event, stream: &BinlogStream) {
        let store = &self.router.context.store;
        let Ok(Some(EventData::RowsEvent(rows))) = event.read_data() else { return self.router.poll_soon() };
        let Some(table) = stream.get_tme(rows.table_id()) else { return self.router.poll_soon() };
        if !store.is_outbox(table.database_name_raw(), table.table_name_raw()) {
            return;
        }
        *self.router.context.last_announcement.lock() = Some(store.now());
        if self.table_id != Some(rows.table_id()) {
            // If this fails, the old layout gives wrong ids at worst, and the sweep makes up for those.
            if store.reinspect().await.is_err() || self.table_id.is_some() {
                self.router.request_sweep(Missed::AnyRows);
            }
            self.table_id = Some(rows.table_id());
        }
        // The rest of a large transaction is left to a sweep, so that it pushes no other row's id out of the queue.
        if !self.inserted.is_empty() && self.router.is_crowded() {
            return self.router.request_sweep(Missed::NewRows);
        }
        let layout = store.id_layout();
        let Some(values) = layout.values(&rows, table) else { return self.router.poll_soon() };
        let hint = |value| Some(Hint::committed(layout.id_type.read_binlog(value)?, self.committed_at));
        match values.iter().map(hint).collect() {
            Some(hints) => self.router.hint(hints),
            None => self.router.poll_soon(),
        }
        self.inserted.add(values);
    }

    fn read_delete(&mut self, event: &Event, stream: &BinlogStream) {
        let Context { store, metrics, .. } = &*self.router.context;
        if let Ok(Some(EventData::RowsEvent(rows))) = event.read_data()
            && self.table_id == Some(rows.table_id())
            && let Some(deleted) = stream.get_tme(rows.table_id()).and_then(|it| store.id_layout().values(&rows, it))
            && let count @ 1.. = self.inserted.remove(&deleted)
        {
            metrics.vanished_rows.inc_by(count as u64);
            if self.reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
                self.reported_at = Some(Instant::now());
                tracing::error!(
                    rows = metrics.vanished_rows.get(),
                    "rows are lost: the writer deletes them in the transaction that inserts them; {KEEP_THE_ROWS}"
                );
            }
        }
    }
}

/// The server logs these in its own spelling. Some ORMs set a savepoint in nearly every transaction.
fn is_transaction_control(statement: &[u8]) -> bool {
    matches!(statement, b"BEGIN" | b"COMMIT")
        || statement.starts_with(b"SAVEPOINT ")
        || statement.starts_with(b"ROLLBACK TO ")
}
