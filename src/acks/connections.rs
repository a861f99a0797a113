//! Bounds the open connections without letting silent ones lock a device out: when all places are taken, the
//! connection that has gone longest without a true receipt gives up its own.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// For a client to take the last answer and send a whole request. Longer than the wait for the recorder.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Connections {
    places: Arc<Semaphore>,
    line: Arc<Mutex<Line>>,
}

/// The connections that may be closed, the first to go first.
#[derive(Default)]
struct Line {
    by_ticket: BTreeMap<u64, CancellationToken>,
    last_ticket: u64,
}

impl Connections {
    pub fn new(most: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(most)), line: Arc::default() }
    }

    /// Waits only while every place is taken by a receipt that is being stored.
    pub async fn admit(&self) -> Connection {
        let place = loop {
            if self.places.available_permits() == 0
                && let Some((_, oldest)) = self.line.lock().by_ticket.pop_first()
            {
                oldest.cancel();
            }
            let freed = tokio::time::timeout(Duration::from_millis(20), self.places.clone().acquire_owned());
            if let Ok(Ok(place)) = freed.await {
                break place;
            }
        };
        let (ticket, is_serving, evicted, progress) = Default::default();
        let connection = Connection { _place: place, line: self.line.clone(), ticket, is_serving, evicted, progress };
        connection.join_line();
        connection
    }
}

pub struct Connection {
    _place: OwnedSemaphorePermit,
    line: Arc<Mutex<Line>>,
    ticket: AtomicU64,
    is_serving: AtomicBool,
    evicted: CancellationToken,
    progress: Notify,
}

impl Connection {
    /// Keeps the connection open while its receipt is stored, and then puts it last in line.
    pub async fn serving<T>(&self, work: impl Future<Output = T>) -> T {
        self.leave_line();
        self.note_progress();
        self.is_serving.store(true, Relaxed);
        let result = work.await;
        self.is_serving.store(false, Relaxed);
        self.join_line();
        result
    }

    pub fn is_serving(&self) -> bool {
        self.is_serving.load(Relaxed)
    }

    pub fn note_progress(&self) {
        self.progress.notify_one();
    }

    /// Ends when the connection must close: its place is needed, or its client is too slow.
    pub async fn unwanted(&self) {
        let stalled = async { while tokio::time::timeout(PATIENCE, self.progress.notified()).await.is_ok() {} };
        self.evicted.run_until_cancelled(stalled).await;
    }

    fn join_line(&self) {
        let line = &mut *self.line.lock();
        line.last_ticket += 1;
        line.by_ticket.insert(line.last_ticket, self.evicted.clone());
        self.ticket.store(line.last_ticket, Relaxed);
    }

    fn leave_line(&self) {
        self.line.lock().by_ticket.remove(&self.ticket.load(Relaxed));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.leave_line();
    }
}
