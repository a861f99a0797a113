//! The running process: it starts, reloads at SIGHUP, and stops in order.

mod delivery;
mod monitor;
mod setup;
mod tasks;

use std::{path::Path, sync::Arc};

use anyhow::{Context as _, ensure};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::setup::Outputs;
use self::{
    delivery::{Delivery, Shared},
    setup::Setup,
    tasks::Tasks,
};
use crate::{
    config::Config,
    dispatch::{AttemptTasks, Missed, settle_results},
    health::Health,
    http, logging,
    metrics::Metrics,
    store::Store,
};

const QUEUED_RESULTS: usize = 2000;

/// Returns after SIGTERM or SIGINT, or with the error that keeps the relay from working.
pub async fn run(path: &Path, config: Config) -> anyhow::Result<()> {
    let (stop_signal, mut hangups) = (stop_signal()?, signal(SignalKind::hangup())?);
    tokio::pin!(stop_signal);
    let file = ConfigFile { path, at_start: config.clone() };
    let setup = Setup::new(config)?;
    // Over HTTP/1.1 each request in flight is a socket.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;

    let health = Health::new(Metrics::new()?, &setup.config);
    let mut tasks = Tasks::default();
    tasks.spawn("the HTTP listener", http::listen(setup.config.http.listen, health.clone()).await?);
    tasks.spawn("the health samples", health.clone().keep_samples());

    let mut relay = tokio::select! {
        () = &mut stop_signal => return Ok(()),
        relay = Relay::start(setup, &file, &mut hangups, &health, &mut tasks) => relay?,
    };
    let failure = tokio::select! {
        () = &mut stop_signal => None,
        failure = tasks.first_failure() => Some(failure),
        failure = relay.reload_until_failure(&file, &mut hangups) => Some(failure),
    };
    relay.stop().await;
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

struct ConfigFile<'a> {
    path: &'a Path,
    at_start: Config,
}

impl ConfigFile<'_> {
    fn read_again(&self) -> anyhow::Result<Setup> {
        Setup::new(Config::load(self.path)?)
    }

    /// Does what is left to do once a configuration is in use, or has been refused.
    fn conclude_reload(&self, result: anyhow::Result<Config>, health: &Health) {
        match result {
            Ok(config) => {
                logging::set_level(config.log.level);
                let changes = [
                    ("http.listen", config.http.listen != self.at_start.http.listen),
                    ("log.format", config.log.format != self.at_start.log.format),
                ];
                for (key, _) in changes.into_iter().filter(|(_, has_changed)| *has_changed) {
                    tracing::warn!("{key} cannot change without a restart, and stays as it was");
                }
                health.set_reload_error(None);
                tracing::info!("reloaded");
            }
            Err(error) => {
                let error = format!("{error:#}");
                tracing::error!(error, "the reload was refused; the relay goes on as it was");
                health.set_reload_error(Some(error));
            }
        }
    }
}

struct Relay {
    config: Config,
    delivery: Delivery,
    /// Earlier deliveries that are finishing their sends.
    stopping: TaskTracker,
    shared: Shared,
    store: watch::Sender<Arc<Store>>,
    settler: TaskTracker,
    no_more_results: CancellationToken,
}

impl Relay {
    async fn start(
        mut setup: Setup,
        file: &ConfigFile<'_>,
        hangups: &mut Signal,
        health: &Arc<Health>,
        tasks: &mut Tasks,
    ) -> anyhow::Result<Self> {
        let store = loop {
            tokio::select! {
                store = setup.wait_for_store(health) => break Arc::new(store?),
                _ = hangups.recv() => {}
            }
            let replace = async {
                let new = file.read_again()?;
                match new.open_store().await {
                    Err(error) if !error.is_temporary() => return Err(error.into()),
                    _ => setup = new,
                }
                Ok(setup.config.clone())
            };
            file.conclude_reload(replace.await, health);
        };
        let (results, queued_results) = mpsc::channel(QUEUED_RESULTS);
        let shared = Shared { health: health.clone(), results, attempts: AttemptTasks::default() };
        let relay = Self {
            config: setup.config.clone(),
            delivery: Delivery::start(setup, store.clone(), &shared, None).await?,
            stopping: TaskTracker::new(),
            shared,
            store: watch::Sender::new(store),
            settler: TaskTracker::new(),
            no_more_results: CancellationToken::new(),
        };
        let settler = settle_results(relay.store.subscribe(), queued_results, relay.no_more_results.clone());
        tasks.spawn("the settler", relay.settler.track_future(settler));
        tasks.spawn("an attempt", relay.shared.attempts.clone().first_panic());
        Ok(relay)
    }

    async fn reload_until_failure(&mut self, file: &ConfigFile<'_>, hangups: &mut Signal) -> anyhow::Error {
        loop {
            tokio::select! {
                failure = self.delivery.first_failure() => return failure,
                _ = hangups.recv() => {}
            }
            let result = self.reload(file).await;
            file.conclude_reload(result.map(|()| self.config.clone()), &self.shared.health);
        }
    }

    async fn reload(&mut self, file: &ConfigFile<'_>) -> anyhow::Result<()> {
        let setup = file.read_again()?;
        // The results that are still to be written are that table's.
        let table = self.store.borrow().table_name();
        ensure!(
            setup.table_name() == table,
            "outbox.table and the database in database.url cannot change without a restart; restart, or go back to {table}"
        );
        let mut store = setup.open_store().await?;
        store.succeed(&self.store.borrow());
        let (store, config) = (Arc::new(store), setup.config.clone());
        let delivery = Delivery::start(setup, store.clone(), &self.shared, Some(&self.delivery)).await?;

        let earlier = std::mem::replace(&mut self.delivery, delivery);
        let (old_router, router) = (earlier.router.clone(), self.delivery.router.clone());
        let stopped = earlier.stop();
        let kept = config.destination_names();
        for name in self.config.destination_names().into_iter().filter(|name| !kept.contains(name)) {
            self.shared.health.metrics.remove_destination(name);
        }
        self.store.send_replace(store);
        self.config = config;
        self.stopping.spawn(async move {
            stopped.await;
            old_router.flush_logs();
            // Those tasks had nobody to tell which rows come next.
            router.request_sweep(Missed::AnyRows);
        });
        Ok(())
    }

    async fn stop(self) {
        tracing::info!("stopping");
        self.shared.health.set_stopping();
        let router = self.delivery.router.clone();
        self.stopping.spawn(self.delivery.stop());
        let drain = async {
            self.stopping.close();
            self.stopping.wait().await;
            self.no_more_results.cancel();
            self.settler.close();
            self.settler.wait().await;
        };
        if tokio::time::timeout(*self.config.dispatch.drain, drain).await.is_err() {
            tracing::warn!("stopped before every result was written; those rows are retried when their leases end");
        }
        router.flush_logs();
    }
}
