//! Looks at something again and again while a workload runs.

use std::{pin::pin, time::Duration};

use futures_util::future::join;
use tokio::{sync::oneshot, time::timeout};

const INTERVAL: Duration = Duration::from_millis(10);

/// Returns at least one sample.
pub(super) async fn during<T>(work: impl Future, sample: impl AsyncFn() -> T) -> Vec<T> {
    let (done, finished) = oneshot::channel();
    let work = async {
        work.await;
        done.send(()).ok();
    };
    let sampling = async {
        let mut finished = pin!(finished);
        let mut samples = vec![sample().await];
        while timeout(INTERVAL, &mut finished).await.is_err() {
            samples.push(sample().await);
        }
        samples
    };
    let ((), samples) = join(work, sampling).await;
    samples
}
