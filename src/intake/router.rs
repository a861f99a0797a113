//! Passes each id to the dispatcher of its row's destination, so that a slow one holds up no other.

use std::sync::Arc;

use crate::{
    dispatch::{Context, Dispatcher, Hint, Hints, Missed, Order},
    store,
};

const BATCH: usize = 500;

pub struct Router {
    pub context: Arc<Context>,
    pub dispatchers: Vec<Arc<Dispatcher>>,
    unrouted: Hints,
}

impl Router {
    pub fn new(context: Arc<Context>, dispatchers: Vec<Arc<Dispatcher>>) -> Arc<Self> {
        Arc::new(Self { context, dispatchers, unrouted: Hints::default() })
    }

    pub fn hint(&self, hints: Vec<Hint>) {
        if let [only] = self.dispatchers.as_slice() {
            only.hint(hints);
        } else if let Some(dropped) = self.unrouted.push(hints) {
            self.request_sweep(dropped);
        }
    }

    pub fn is_crowded(&self) -> bool {
        self.unrouted.is_crowded() || self.dispatchers.iter().all(|it| it.is_paused || it.hints.is_crowded())
    }

    pub fn flush_logs(&self) {
        self.dispatchers.iter().for_each(|dispatcher| dispatcher.flush_log());
    }

    pub fn poll_soon(&self) {
        self.dispatchers.iter().for_each(|dispatcher| dispatcher.poll_trigger.poll_soon());
    }

    pub fn request_sweep(&self, missed: Missed) {
        self.dispatchers.iter().for_each(|dispatcher| dispatcher.request_sweep(missed));
    }

    /// Runs until it is dropped.
    pub async fn run(self: Arc<Self>) {
        loop {
            self.unrouted.wait().await;
            if self.route(self.unrouted.take(BATCH, Order::OldestFirst)).await.is_err() {
                self.request_sweep(Missed::AnyRows);
            }
        }
    }

    async fn route(&self, hints: Vec<Hint>) -> store::Result<()> {
        let ids: Vec<_> = hints.iter().map(|hint| hint.id.clone()).collect();
        let routes = self.context.store.routes_of(&ids).await?;
        for hint in hints {
            // A row that is absent even to an uncommitted read has been deleted or rolled back.
            if let Some(route) = routes.get(&hint.id) {
                self.dispatchers[self.context.routing.owner(route.0.as_deref())].hint([hint]);
            }
        }
        Ok(())
    }
}
