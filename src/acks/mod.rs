//! Takes back the receipts that messages carry, and records them. Nothing here touches a row of the outbox.

mod connections;
mod handler;
mod listener;
mod recorder;
mod sample;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::{handler::AckHandler, listener::Listener};
pub use self::{listener::bind, sample::Sample};
use crate::{config::Acks, message::ReceiptSigner, metrics::Metrics, store::Store};

/// Returns the listener's task and the recorder's. Once `stopping` is cancelled, both end
/// when the receipts in hand have been answered.
pub fn start(
    config: &Acks,
    socket: &std::net::TcpListener,
    receipt_signer: Arc<ReceiptSigner>,
    store: Arc<Store>,
    metrics: &Arc<Metrics>,
    stopping: CancellationToken,
) -> anyhow::Result<(impl Future<Output = ()> + use<>, impl Future<Output = ()> + use<>)> {
    let (queue, recorder) = recorder::start(store.receipts(config), metrics.clone());
    let routes = AckHandler::new(config, receipt_signer, store, queue, metrics.clone()).into_routes();
    Ok((Listener::new(config, socket.try_clone()?, routes, stopping)?.run(), recorder))
}
