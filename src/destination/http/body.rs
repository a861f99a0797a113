//! Reads a reply's body, which may come late, stall or never end.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame, Incoming};
use tokio::{sync::Semaphore, task::yield_now, time::timeout};

const LONGEST_BODY: usize = 64 * 1024;
/// hyper hands over one chunk at a time, and its task must run before the next, or the end, shows.
const MOST_YIELDS: usize = 3;
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

pub struct BodyReader {
    /// `None` once there is nothing more to read.
    rest: Option<Incoming>,
    is_broken: bool,
    pub bytes: Vec<u8>,
}

impl BodyReader {
    /// Takes what came with the head. That is usually all, and costs no timer and no task.
    pub async fn start(body: Incoming) -> Self {
        let mut reader = Self { rest: Some(body), is_broken: false, bytes: Vec::new() };
        let mut yields = 0;
        while let Some(rest) = &mut reader.rest {
            match rest.frame().now_or_never() {
                Some(frame) => reader.push(frame),
                None if yields == MOST_YIELDS || reader.bytes.is_empty() => break,
                None => {
                    yields += 1;
                    yield_now().await;
                }
            }
        }
        reader
    }

    /// Reads on, for at most `limit`.
    pub async fn finish(&mut self, limit: Duration) {
        if self.rest.is_some() {
            // Boxed, so that every send's future does not carry a timer.
            let _ = Box::pin(timeout(limit, self.read_to_end())).await;
        }
    }

    /// Whether the body has stalled or broken off, short of its end and of the size limit.
    pub fn is_incomplete(&self) -> bool {
        self.rest.is_some() || self.is_broken
    }

    /// Reads and drops the rest in the background, so that the connection can be reused. `held` is kept until then.
    /// With no permit left the rest is dropped unread, which closes an HTTP/1.1 connection or an HTTP/2 stream.
    pub fn drain(&mut self, permits: &Arc<Semaphore>, held: impl Send + 'static) {
        if let Some(rest) = self.rest.take()
            && let Ok(permit) = permits.clone().try_acquire_owned()
        {
            tokio::spawn(async move {
                Self { rest: Some(rest), is_broken: false, bytes: Vec::new() }.finish(LONGEST_DRAIN).await;
                drop((permit, held));
            });
        }
    }

    async fn read_to_end(&mut self) {
        while let Some(rest) = &mut self.rest {
            let frame = rest.frame().await;
            self.push(frame);
        }
    }

    fn push(&mut self, frame: Option<hyper::Result<Frame<Bytes>>>) {
        self.is_broken = matches!(frame, Some(Err(_)));
        let Some(Ok(frame)) = frame else {
            self.rest = None;
            return;
        };
        let data = frame.into_data().unwrap_or_default();
        self.bytes.extend_from_slice(&data[..data.len().min(LONGEST_BODY - self.bytes.len())]);
        if self.bytes.len() == LONGEST_BODY {
            self.rest = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Empty;
    use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    use testkit::{FakeWebhook, Gate, Reply, eventually};

    use super::*;

    async fn start_reading(hook: &FakeWebhook) -> BodyReader {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        BodyReader::start(client.get(hook.url().parse().unwrap()).await.unwrap().into_body()).await
    }

    #[tokio::test]
    async fn a_small_body_that_comes_with_its_head_leaves_nothing_to_wait_for() {
        let hook = FakeWebhook::start();
        let open = Gate::closed();
        open.open();
        let chunked = Reply::ok().body("fine").body_held_by(&open);
        for (reply, expected) in [(Reply::ok(), ""), (Reply::ok().body("fine"), "fine"), (chunked, "fine")] {
            hook.always(reply);
            let reader = start_reading(&hook).await;
            assert_eq!((reader.is_incomplete(), &*reader.bytes), (false, expected.as_bytes()));
        }
    }

    #[tokio::test]
    async fn an_endless_body_is_cut_at_the_limit() {
        let hook = FakeWebhook::start();
        hook.always(Reply::ok().endless_body());
        let mut reader = start_reading(&hook).await;
        reader.finish(testkit::PATIENCE).await;
        assert_eq!((reader.is_incomplete(), reader.bytes.len()), (false, LONGEST_BODY));
    }

    #[tokio::test]
    async fn stalled_bodies_are_drained_only_with_a_permit_and_only_for_a_time() {
        let hook = FakeWebhook::start();
        hook.always(Reply::ok().stalled_body());
        let mut readers = futures_util::future::join_all((0..5).map(|_| start_reading(&hook))).await;
        let (permits, held) = (Arc::new(Semaphore::new(2)), Arc::new(()));

        for reader in &mut readers {
            reader.drain(&permits, held.clone());
        }

        assert_eq!(Arc::strong_count(&held) - 1, 2);
        eventually("both are given up", async || permits.available_permits() == 2).await;
        eventually("every connection is closed", async || hook.open_connections() == 0).await;
    }
}
