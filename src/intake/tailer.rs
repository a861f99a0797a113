//! Keeps a binlog stream open. It starts at the log's end and then sweeps, so it needs no stored offset.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::StreamExt;
use mysql_async::BinlogStream;

use super::{Router, events::Reader};
use crate::{
    dispatch::Missed,
    logging::LogOnChange,
    store::{self, Error, HEARTBEAT, LogEnd, Origin},
};

/// A dead peer raises no error. Ten missed heartbeats stand in for one.
const LONGEST_SILENCE: Duration = HEARTBEAT.saturating_mul(10);
const LOG_END_INTERVAL: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// For a binlog that is off or not permitted.
const RECONNECT_DELAY_WHEN_REFUSED: Duration = Duration::from_secs(5);

pub struct Tailer {
    router: Arc<Router>,
    warning: LogOnChange,
}

impl Tailer {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, warning: LogOnChange::default() }
    }

    /// Runs until it is dropped. `first_attempt_ended` is called once, whichever way that attempt went.
    pub async fn run(mut self, first_attempt_ended: impl FnOnce()) {
        let context = self.router.context.clone();
        let mut first_attempt_ended = Some(first_attempt_ended);
        let mut attempt_ended = || first_attempt_ended.take().into_iter().for_each(|notify| notify());
        loop {
            let Err(error) = self.tail(&mut attempt_ended).await;
            context.metrics.binlog_connected.set(0);
            *context.binlog_since.lock() = None;
            if self.warning.is_new(&error) {
                tracing::warn!(%error, "no binlog: the poller alone finds new rows");
            }
            attempt_ended();
            let is_refused = !error.is_temporary() && !error.problems().is_empty();
            tokio::time::sleep(if is_refused { RECONNECT_DELAY_WHEN_REFUSED } else { RECONNECT_DELAY }).await;
        }
    }

    async fn tail(&mut self, connected: &mut impl FnMut()) -> store::Result<Infallible> {
        let context = &self.router.context;
        let (mut stream, end, origin) = context.store.open_binlog().await?;
        // The server refuses a stream in place of its first event.
        next_event(&mut stream).await?;
        context.metrics.heard_from_binlog(Duration::ZERO);
        context.metrics.binlog_connected.set(1);
        *context.binlog_since.lock() = Some(context.store.now());
        self.warning.clear();
        tracing::info!("binlog connected");
        self.router.request_sweep(Missed::AnyRows);
        connected();

        let logged_events = AtomicU64::new(0);
        let read = async {
            let mut reader = Reader::new(&self.router);
            loop {
                let event = next_event(&mut stream).await?;
                logged_events.fetch_add(u64::from(reader.read(&event, &stream).await), Relaxed);
                // Buffered and decompressed events come with no wait that would let other tasks run.
                tokio::task::consume_budget().await;
            }
        };
        tokio::select! {
            error = read => error,
            error = self.watch_log_end(end, &origin, &logged_events) => error,
        }
    }

    /// Fails when the stream is alive but deaf, as after a reset of the logs: the log's end moves, and no event
    /// comes. Also fails when the pool has left the stream's server.
    async fn watch_log_end(
        &self,
        mut last_end: LogEnd,
        origin: &Origin,
        logged_events: &AtomicU64,
    ) -> store::Result<Infallible> {
        let store = &self.router.context.store;
        let (mut events_at_last_end, mut awaited_since) = (0, None);
        loop {
            tokio::time::sleep(LOG_END_INTERVAL).await;
            let events = logged_events.load(Relaxed);
            if !store.pool.is_current(origin) {
                return Err(Error::StreamEnded("database.url has moved, or its server is no longer the primary"));
            }
            if awaited_since.take() == Some(events) {
                return Err(Error::Unavailable("the binlog has moved on without this stream".into()));
            }
            let Ok(end) = store.log_end().await else { continue };
            if end != last_end {
                awaited_since = Some(events_at_last_end);
            }
            (last_end, events_at_last_end) = (end, events);
        }
    }
}

async fn next_event(stream: &mut BinlogStream) -> store::Result<mysql_async::binlog::events::Event> {
    match tokio::time::timeout(LONGEST_SILENCE, stream.next()).await {
        Ok(Some(Ok(event))) => store::check_event_size(&event).map(|()| event),
        Ok(Some(Err(error))) => Err(store::stream_error(error)),
        Ok(None) => Err(Error::Unavailable("the server ended the binlog stream".into())),
        Err(_) => Err(Error::Unavailable("the binlog stream went silent".into())),
    }
}
