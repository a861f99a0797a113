//! The operators' listener: probes, metrics and the status page. Nothing here waits on MySQL.

mod status_page;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tokio::net::TcpListener;

use self::status_page::StatusPage;
use crate::{dispatch::Broken, metrics::Metrics};

pub struct Health {
    pub metrics: Arc<Metrics>,
    pub broken: Arc<Broken>,
    started: AtomicBool,
}

impl Health {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self { metrics, broken: Arc::default(), started: AtomicBool::new(false) })
    }

    pub fn set_started(&self, started: bool) {
        self.started.store(started, Relaxed);
        self.export_readiness();
    }

    pub fn export_readiness(&self) {
        self.metrics.ready.set(self.readiness().is_ok().into());
    }

    /// Why the relay cannot deliver, if it cannot. A destination's fault is no reason: another relay would meet it too.
    pub fn readiness(&self) -> Result<(), &'static str> {
        if self.metrics.database_up.get() == 0 {
            Err("MySQL is unavailable")
        } else if !self.started.load(Relaxed) {
            Err("starting or stopping")
        } else if self.broken.load.load(Relaxed) {
            Err("message.load does not run")
        } else if self.broken.poll.load(Relaxed) || self.broken.write.load(Relaxed) {
            Err("MySQL refuses to poll or claim; the log says why")
        } else {
            Ok(())
        }
    }
}

/// Binds the address, and returns the task that serves it.
pub async fn listen(address: SocketAddr, health: Arc<Health>) -> anyhow::Result<impl Future<Output = ()>> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; change http.listen"))?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    let page = Arc::new(StatusPage::new(health.metrics.clone()));
    let routes = Router::new()
        .route("/", get(async |State(page): State<Arc<StatusPage>>| page.respond()).with_state(page.clone()))
        // A task that dies ends the process, so a process that answers would gain nothing from a restart.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .with_state(health);
    Ok(async move {
        tokio::select! {
            Err(error) = axum::serve(listener, routes) => tracing::error!(%error, "the HTTP listener failed"),
            () = page.keep_history() => {}
        }
    })
}

async fn readyz(State(health): State<Arc<Health>>) -> impl IntoResponse {
    match health.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

async fn metrics(State(health): State<Arc<Health>>) -> impl IntoResponse {
    let text = health.metrics.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok::<_, StatusCode>(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
