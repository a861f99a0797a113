//! Starts the relay's tasks, and stops them in order.

mod monitor;
mod tasks;

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use backon::{ConstantBuilder, Retryable};
use futures_util::future::join_all;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::tasks::Tasks;
use crate::{
    acks,
    config::Config,
    destination::{self, Destination, Routing},
    dispatch::{AttemptTasks, Context, Dispatcher, Holds, Rate, TokenCleaner, settle_results},
    http::{self, Health},
    intake::{Poller, Router, Tailer, follow_keys, hint_newest_rows},
    message::Composer,
    metrics::Metrics,
    retention,
    store::{self, Access, Pool, Store},
};

const QUEUED_RESULTS: usize = 2000;
const QUEUED_SUCCESSORS: usize = 4096;

/// The parts that a configuration makes before MySQL is reached.
pub struct Parts {
    pub composer: Composer,
    pub destinations: Vec<(String, Arc<dyn Destination>)>,
}

impl Parts {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Self::join(config, Composer::new(config)?, destination::from_config(config)?)
    }

    /// Checks that the templates suit the destinations.
    pub fn join(
        config: &Config,
        composer: Composer,
        destinations: Vec<(String, Arc<dyn Destination>)>,
    ) -> anyhow::Result<Self> {
        for (_, destination) in &destinations {
            composer.check_templates(|template| destination.check_template(template, config.acks.is_some()))?;
        }
        Ok(Self { composer, destinations })
    }

    /// Checks that the load query selects what the templates and the destinations need.
    pub fn check_columns(&self, store: &Store) -> anyhow::Result<()> {
        let (columns, has_templates) = (store.source_columns(), self.composer.has_templates());
        self.composer.check_columns(columns)?;
        self.destinations.iter().try_for_each(|(_, destination)| destination.check_columns(columns, has_templates))
    }
}

/// Returns after SIGTERM or SIGINT, or with the error that keeps the relay from working.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let stop_signal = stop_signal()?;
    tokio::pin!(stop_signal);
    let pool = Pool::configure(&config, Access::Write)?;
    let parts = Parts::new(&config)?;
    // Over HTTP/1.1 each request in flight is a socket.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;

    let metrics = Arc::new(Metrics::new()?);
    metrics.binlog_enabled.set(config.binlog.enabled.into());
    let health = Health::new(metrics.clone());
    let mut tasks = Tasks::default();
    tasks.spawn("the HTTP listener", http::listen(config.http.listen, health.clone()).await?);

    let stopping = CancellationToken::new();
    let drain = tokio::select! {
        () = &mut stop_signal => return Ok(()),
        drain = start(&config, pool, parts, &health, &stopping, &mut tasks) => drain?,
    };
    let failure = tokio::select! {
        () = &mut stop_signal => None,
        failure = tasks.first_failure() => Some(failure),
    };

    tracing::info!("stopping");
    health.set_started(false);
    stopping.cancel();
    if tokio::time::timeout(*config.dispatch.drain, drain.finish()).await.is_err() {
        tracing::warn!("stopped before every result was written; those rows are retried when their leases end");
    }
    failure.map_or(Ok(()), Err)
}

fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The work that a stop waits for, stage by stage.
struct Drain {
    claims: TaskTracker,
    attempts: AttemptTasks,
    /// The settler, and the two tasks that take receipts.
    writers: TaskTracker,
    no_more_results: CancellationToken,
    destinations: Vec<Arc<dyn Destination>>,
}

impl Drain {
    async fn finish(self) {
        for stage in [&self.claims, &self.attempts.running] {
            stage.close();
            stage.wait().await;
        }
        self.no_more_results.cancel();
        self.writers.close();
        tokio::join!(self.writers.wait(), join_all(self.destinations.iter().map(|destination| destination.close())));
    }
}

async fn start(
    config: &Config,
    pool: Arc<Pool>,
    parts: Parts,
    health: &Arc<Health>,
    stopping: &CancellationToken,
    tasks: &mut Tasks,
) -> anyhow::Result<Drain> {
    let store = Arc::new(open_store(pool, config).await?);
    parts.check_columns(&store)?;
    let metrics = &health.metrics;

    let (claims, attempts, writers, no_more_results) = Default::default();
    let destinations = parts.destinations.iter().map(|(_, destination)| destination.clone()).collect();
    let drain = Drain { claims, attempts, writers, no_more_results, destinations };
    if let Some((acks, notary)) = config.acks.as_ref().zip(parts.composer.notary.clone()) {
        let (listener, recorder) = acks::start(acks, notary, store.clone(), metrics, stopping.clone())?;
        tasks.spawn("the receipt listener", drain.writers.track_future(listener));
        tasks.spawn("the receipt recorder", drain.writers.track_future(recorder));
    }
    let (results, queued_results) = mpsc::channel(QUEUED_RESULTS);
    let (successors, queued_successors) = mpsc::channel(QUEUED_SUCCESSORS);
    let context = Arc::new(Context {
        store: store.clone(),
        composer: parts.composer,
        routing: Routing::new(config),
        metrics: metrics.clone(),
        rate: Rate::new(config.dispatch.rate_limit),
        token_cleaner: TokenCleaner::default(),
        timeout: *config.dispatch.timeout,
        results,
        successors,
        keys_lost: true.into(),
        binlog_since: None.into(),
        broken: health.broken.clone(),
        stopping: stopping.clone(),
        attempts: drain.attempts.clone(),
        holds: Holds::default(),
    });
    tasks.spawn(
        "the settler",
        drain.writers.track_future(settle_results(store.clone(), queued_results, drain.no_more_results.clone())),
    );

    tasks.spawn("an attempt", drain.attempts.clone().first_panic());

    let (mut dispatchers, mut pollers) = (Vec::new(), Vec::new());
    for (index, (name, destination)) in parts.destinations.into_iter().enumerate() {
        let dispatcher = Dispatcher::new(context.clone(), index, name, destination, config);
        let mut poller = Poller::new(dispatcher.clone(), *config.poller.interval);
        // Rows that this poll does not see are known to be new. A failure shows again in the next.
        let _ = poller.poll().await;
        pollers.push(poller);
        dispatchers.push(dispatcher);
    }
    // Nothing is claimed before here, so a stop during the start leaves every row as it was.
    for (dispatcher, poller) in dispatchers.iter().zip(pollers) {
        let check_interval = config.fcm.clone().unwrap_or_default().check_interval;
        tasks.spawn("the credential check", dispatcher.clone().watch_credentials(*check_interval));
        tasks.spawn("the failure policy's clock", dispatcher.limiter.clone().keep_time());
        tasks.spawn("the search for probes", hint_newest_rows(dispatcher.clone()));
        tasks.spawn("the hints' claims", drain.claims.track_future(dispatcher.clone().follow_hints()));
        tasks.spawn("the poller", drain.claims.track_future(poller.run()));
    }

    let router = Router::new(context, dispatchers);
    tasks.spawn("the router", router.clone().run());
    if store.is_ordered() {
        tasks.spawn("the ordering keys' task", follow_keys(router.clone(), queued_successors, *config.poller.interval));
    }
    metrics.database_up.set(1);
    tasks.spawn("the database check", monitor::watch_database(store.clone(), health.clone()));
    tasks.spawn("the address check", monitor::watch_address(store.clone()));
    tasks.spawn("the write check", monitor::watch_writes(store.clone()));
    tasks.spawn("the backlog count", monitor::watch_backlog(router.clone()));
    tasks.spawn("retention", retention::follow_schedule(store.clone(), config.retention.clone(), metrics.clone()));
    let health = health.clone();
    let started = move || {
        health.set_started(true);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");
    };
    if config.binlog.enabled {
        tasks.spawn("the binlog tailer", Tailer::new(router).run(started));
    } else {
        started();
    }
    Ok(drain)
}

/// Waits for a server that is not up yet. Any other error ends the start.
async fn open_store(pool: Arc<Pool>, config: &Config) -> store::Result<Store> {
    let open = || async {
        let store = Store::open(pool.clone(), config).await?;
        store.check_claims().await?;
        store.check_receipts(config).await?;
        Ok(store)
    };
    let mut last_warning = None;
    open.retry(ConstantBuilder::new().with_delay(Duration::from_millis(500)).without_max_times())
        .when(store::Error::is_temporary)
        .notify(|error, _| {
            if last_warning.replace(error.to_string()) != Some(error.to_string()) {
                tracing::warn!(%error, "waiting for MySQL");
            }
        })
        .await
}
