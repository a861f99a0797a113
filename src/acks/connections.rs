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
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connections {
    places: Arc<Semaphore>,
    queue: Arc<Mutex<EvictionQueue>>,
}

/// The connections that may be closed, the first to go first.
#[derive(Default)]
struct EvictionQueue {
    by_ticket: BTreeMap<u64, CancellationToken>,
    last_ticket: u64,
}

impl Connections {
    pub fn new(most: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(most)), queue: Arc::default() }
    }

    /// Waits only while every place is taken by a receipt that is being stored.
    pub async fn admit(&self) -> Connection {
        let place = loop {
            if self.places.available_permits() == 0
                && let Some((_, oldest)) = self.queue.lock().by_ticket.pop_first()
            {
                oldest.cancel();
            }
            let freed = tokio::time::timeout(Duration::from_millis(20), self.places.clone().acquire_owned());
            if let Ok(Ok(place)) = freed.await {
                break place;
            }
        };
        let (ticket, is_serving, evicted, progress) = Default::default();
        let connection = Connection { _place: place, queue: self.queue.clone(), ticket, is_serving, evicted, progress };
        connection.enqueue();
        connection
    }
}

pub struct Connection {
    _place: OwnedSemaphorePermit,
    queue: Arc<Mutex<EvictionQueue>>,
    ticket: AtomicU64,
    is_serving: AtomicBool,
    evicted: CancellationToken,
    progress: Notify,
}

impl Connection {
    /// Keeps the connection open while its receipt is stored, and then puts it last in the queue.
    pub async fn serving<T>(&self, work: impl Future<Output = T>) -> T {
        self.dequeue();
        self.note_progress();
        self.is_serving.store(true, Relaxed);
        let result = work.await;
        self.is_serving.store(false, Relaxed);
        self.enqueue();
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
        let stalled = async { while tokio::time::timeout(IDLE_TIMEOUT, self.progress.notified()).await.is_ok() {} };
        self.evicted.run_until_cancelled(stalled).await;
    }

    fn enqueue(&self) {
        let queue = &mut *self.queue.lock();
        queue.last_ticket += 1;
        queue.by_ticket.insert(queue.last_ticket, self.evicted.clone());
        self.ticket.store(queue.last_ticket, Relaxed);
    }

    fn dequeue(&self) {
        self.queue.lock().by_ticket.remove(&self.ticket.load(Relaxed));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.dequeue();
    }
}
