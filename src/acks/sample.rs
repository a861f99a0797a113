//! The newest sent rows beside their receipts. The cost is the sample's, however large the tables are.

use std::time::Duration;

use crate::{
    config::{Acks, Config},
    destination::Routing,
    row::{Row, Status, Time, between},
    store::{self, Filter, Found, Store},
};

pub struct Sample {
    /// Newest first.
    pub pushes: Vec<Push>,
    /// If there are more sent rows, when the newest of those was created.
    pub stopped_at: Option<Time>,
}

/// A row that was sent through FCM. No other carries a receipt.
pub struct Push {
    pub row: Row,
    /// `None` while no device has confirmed it.
    pub to_device: Option<Duration>,
}

impl Sample {
    pub async fn read(
        store: &Store,
        config: &Config,
        acks: &Acks,
        filter: &Filter,
        size: usize,
    ) -> store::Result<Self> {
        let Found { mut rows, cutoff } = store.newest(&[Status::Sent], filter, size + 1).await?;
        let cut_at = cutoff.map(|cutoff| cutoff.reached.unwrap_or_else(|| store.now()));
        let stopped_at = rows.get(size).map(|row| row.created_at).or(cut_at);
        rows.truncate(size);
        let routing = Routing::new(config);
        let fcm = routing.resolve(Some("fcm")).ok();
        rows.retain(|row| routing.resolve(row.destination.as_deref()).ok() == fcm);

        let ids: Vec<_> = rows.iter().map(|row| row.id.to_string()).collect();
        let receipts = store.receipts(acks).find(&ids.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        let to_device = |id| receipts.get(id).map(|receipt| between(receipt.sent_at, receipt.confirmed_at));
        let pushes = rows.into_iter().zip(&ids).map(|(row, id)| Push { row, to_device: to_device(id) });
        Ok(Self { pushes: pushes.collect(), stopped_at })
    }
}
