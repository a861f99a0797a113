//! The tasks that deliver under one configuration. A reload starts new ones while the old ones finish their sends, as a
//! second relay would.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
};

use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Setup, monitor, tasks::Tasks};
use crate::{
    acks,
    config::Config,
    destination::Routing,
    dispatch::{AttemptTasks, Context, Dispatcher, Finished, Holds, Rate, Refusals, TokenCleaner},
    health::Health,
    intake::{Poller, Router, Tailer, follow_keys, hint_newest_rows},
    retention,
    store::{Store, Successor},
};

const QUEUED_SUCCESSORS: usize = 4096;

/// What outlasts a reload.
pub struct Shared {
    pub health: Arc<Health>,
    pub results: mpsc::Sender<Finished>,
    pub attempts: AttemptTasks,
}

pub struct Delivery {
    pub router: Arc<Router>,
    /// Those that end at once at a stop.
    background: Tasks,
    /// Those that a stop waits for, or needs meanwhile.
    draining: Tasks,
    claims: TaskTracker,
    receipts: TaskTracker,
    /// With the address as it was configured. A reload keeps it open, so that no device is refused.
    receipt_socket: Option<(SocketAddr, TcpListener)>,
}

impl Delivery {
    /// Nothing runs before its last wait, so an error or a stop until then leaves everything as it was.
    pub async fn start(
        setup: Setup,
        store: Arc<Store>,
        shared: &Shared,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let Setup { config, outputs, .. } = setup;
        outputs.check_columns(&store)?;
        let (metrics, stopping) = (&shared.health.metrics, CancellationToken::new());

        let (mut receipt_socket, mut receipt_tasks) = (None, None);
        if let Some((acks, receipt_signer)) = config.acks.as_ref().zip(outputs.message_builder.receipt_signer.clone()) {
            let socket = match earlier.and_then(|earlier| earlier.receipt_socket.as_ref()) {
                Some((address, socket)) if *address == acks.listen => socket.try_clone()?,
                _ => acks::bind(acks.listen)?,
            };
            receipt_tasks = Some(acks::start(acks, &socket, receipt_signer, store.clone(), metrics, stopping.clone())?);
            receipt_socket = Some((acks.listen, socket));
        }

        let (successors, queued_successors) = mpsc::channel(QUEUED_SUCCESSORS);
        let context = Arc::new(Context {
            started_at: store.now(),
            store,
            message_builder: outputs.message_builder,
            routing: Routing::new(&config),
            metrics: metrics.clone(),
            rate: Rate::new(config.dispatch.rate_limit),
            token_cleaner: TokenCleaner::default(),
            timeout: *config.dispatch.timeout,
            results: shared.results.clone(),
            successors,
            keys_lost: true.into(),
            binlog_since: None.into(),
            last_announcement: None.into(),
            refusals: Refusals::default(),
            stopping,
            attempts: shared.attempts.sibling(),
            holds: Holds::default(),
        });
        let (mut dispatchers, mut pollers) = (Vec::new(), Vec::new());
        for (index, (name, destination)) in outputs.destinations.into_iter().enumerate() {
            let before_reload =
                earlier.and_then(|earlier| earlier.router.dispatchers.iter().find(|it| it.name == name));
            let dispatcher =
                Dispatcher::new(context.clone(), index, name, destination, &config, before_reload.map(Arc::as_ref));
            let mut poller = Poller::new(dispatcher.clone(), *config.poller.interval);
            // Rows that this poll does not see are known to be new. A failure shows again in the next.
            let _ = poller.poll().await;
            pollers.push(poller);
            dispatchers.push(dispatcher);
        }

        let mut delivery = Self {
            router: Router::new(context, dispatchers.clone()),
            background: Tasks::default(),
            draining: Tasks::default(),
            claims: TaskTracker::new(),
            receipts: TaskTracker::new(),
            receipt_socket,
        };
        if let Some((listener, recorder)) = receipt_tasks {
            delivery.draining.spawn("the receipt listener", delivery.receipts.track_future(listener));
            delivery.draining.spawn("the receipt recorder", delivery.receipts.track_future(recorder));
        }
        for (dispatcher, poller) in dispatchers.into_iter().zip(pollers) {
            delivery.spawn_for_destination(dispatcher, poller, &config);
        }
        shared.health.watch(delivery.router.clone());
        delivery.spawn_for_table(queued_successors, &shared.health, &config);
        Ok(delivery)
    }

    fn spawn_for_destination(&mut self, dispatcher: Arc<Dispatcher>, poller: Poller, config: &Config) {
        let Self { background, draining, claims, .. } = self;
        let Dispatcher { name, is_paused, destination, metrics, limiter, .. } = &*dispatcher;
        tracing::info!(destination = %name, key_id = destination.key_id(), paused = is_paused, "configured");
        metrics.paused_by_config.set((*is_paused).into());
        background.spawn("the failure policy's clock", limiter.clone().keep_time());
        draining.spawn("the log's counts", dispatcher.clone().log_counts());
        if !is_paused {
            let check_interval = config.fcm.clone().unwrap_or_default().check_interval;
            background.spawn("the credential check", dispatcher.clone().watch_credentials(*check_interval));
            background.spawn("the search for probes", hint_newest_rows(dispatcher.clone()));
            draining.spawn("the hints' claims", claims.track_future(dispatcher.follow_hints()));
            draining.spawn("the poller", claims.track_future(poller.run()));
        }
    }

    fn spawn_for_table(&mut self, successors: mpsc::Receiver<Successor>, health: &Arc<Health>, config: &Config) {
        let Self { router, background, draining, .. } = self;
        let Context { store, metrics, .. } = &*router.context;
        background.spawn("the router", router.clone().run());
        if store.is_ordered() {
            background
                .spawn("the ordering keys' task", follow_keys(router.clone(), successors, *config.poller.interval));
        }
        background.spawn("the database check", monitor::watch_database(router.context.clone(), health.clone()));
        draining.spawn("the address check", monitor::watch_address(store.clone()));
        background.spawn("the write check", monitor::watch_writes(store.clone()));
        background.spawn("the backlog count", monitor::watch_backlog(router.clone(), health.clone()));
        background
            .spawn("retention", retention::follow_schedule(store.clone(), config.retention.clone(), metrics.clone()));

        metrics.binlog_enabled.set(config.binlog.enabled.into());
        let health = health.clone();
        if config.binlog.enabled {
            background.spawn("the binlog tailer", Tailer::new(router.clone()).run(move || health.set_started()));
        } else {
            metrics.binlog_connected.set(0);
            health.set_started();
        }
    }

    pub async fn first_failure(&mut self) -> anyhow::Error {
        tokio::select! {
            failure = self.background.first_failure() => failure,
            failure = self.draining.first_failure() => failure,
        }
    }

    /// From here on nothing is claimed, and no send starts. The future ends once every result is written or queued.
    pub fn stop(self) -> impl Future<Output = ()> {
        let Self { router, draining, claims, receipts, .. } = self;
        router.context.stopping.cancel();
        async move {
            for stage in [&claims, &router.context.attempts.running] {
                stage.close();
                stage.wait().await;
            }
            receipts.close();
            let closed = join_all(router.dispatchers.iter().map(|dispatcher| dispatcher.destination.close()));
            tokio::join!(receipts.wait(), closed);
            drop(draining);
        }
    }
}
