//! Opens the binlog at its end.

pub mod row_events;

use std::time::Duration;

use mysql_async::{
    BinlogStream, BinlogStreamRequest, IoError,
    binlog::{
        EventType,
        events::{Event, TransactionPayloadEvent},
    },
};
use mysql_common::proto::codec::error::PacketCodecError;

use crate::{
    problem::problem,
    store::{Error, IdLayout, Origin, Result, Store, connection::pool::Session},
};

pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// The driver holds an event of any table in memory, several times over. A larger one ends the stream, and the next
/// stream starts past it. This is just under the protocol's largest packet, so the first header gives it away.
const LARGEST_EVENT: usize = 16_000_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LogEnd {
    pub(in crate::store) file: Vec<u8>,
    position: u64,
}

impl Session {
    /// The statement was renamed in MySQL 8.2, and the old name removed in 8.4.
    pub(in crate::store) fn show_log_status(&self) -> &'static str {
        if self.is_mysql_since((8, 2, 0)) { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }
    }

    pub(in crate::store) async fn log_end(&mut self) -> Result<LogEnd> {
        let end = self.rows(self.show_log_status()).await.map_err(no_grant)?.pop();
        let end = end.and_then(|mut cells| Some(LogEnd { file: cells.bytes()?, position: cells.number()? }));
        end.ok_or_else(|| Error::from(problem!("the server's binlog is off"; "start it with --log-bin")))
    }
}

pub(in crate::store) fn stream_request(file: &[u8], position: u64) -> BinlogStreamRequest<'_> {
    // Two clients with one id evict each other. Real replicas have low ones.
    BinlogStreamRequest::new(fastrand::u32(1 << 30..)).with_filename(file).with_pos(position)
}

fn no_grant(error: Error) -> Error {
    error.explain("cannot read the binlog", "grant REPLICATION SLAVE and REPLICATION CLIENT on *.* to the relay's user")
}

pub fn stream_error(error: mysql_async::Error) -> Error {
    if let mysql_async::Error::Io(IoError::Io(cause)) = &error
        && let Some(PacketCodecError::PacketTooLarge) = cause.get_ref().and_then(|cause| cause.downcast_ref())
    {
        return too_large();
    }
    error.into()
}

/// The driver has unpacked a compressed transaction by now. Ending the stream frees it, and spares the copies.
pub fn check_event_size(event: &Event) -> Result<()> {
    let is_compressed = event.header().event_type_raw() == EventType::TRANSACTION_PAYLOAD_EVENT as u8;
    let is_too_large = |payload: TransactionPayloadEvent<'_>| payload.uncompressed_size() > LARGEST_EVENT as u64;
    if is_compressed && event.read_event().is_ok_and(is_too_large) { Err(too_large()) } else { Ok(()) }
}

fn too_large() -> Error {
    Error::StreamEnded("an event is too large to read, so the stream starts again past it")
}

impl Store {
    pub async fn log_end(&self) -> Result<LogEnd> {
        self.pool.session().await?.log_end().await
    }

    pub async fn open_binlog(&self) -> Result<(BinlogStream, LogEnd, Origin)> {
        let mut session = self.pool.new_limited_session(LARGEST_EVENT).await?;
        let period = HEARTBEAT.as_nanos();
        let setup = format!(
            "SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, \
             @mariadb_slave_capability = 4, net_write_timeout = 60"
        );
        session.execute(&setup).await?;
        let (end, origin) = (session.log_end().await?, session.origin.clone());
        let stream = session.into_binlog(stream_request(&end.file, end.position)).await.map_err(no_grant)?;
        Ok((stream, end, origin))
    }

    pub fn id_layout(&self) -> IdLayout {
        let table = self.table();
        IdLayout { id_type: table.id_type, position: table.id_position, column_count: table.column_count }
    }

    pub fn is_outbox(&self, database: &[u8], table: &[u8]) -> bool {
        table.eq_ignore_ascii_case(self.outbox.table.as_bytes())
            && database.eq_ignore_ascii_case(self.pool.address.database().as_bytes())
    }
}
