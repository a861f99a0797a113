//! The operators' listener: probes, metrics and the status. Nothing here waits on MySQL.

mod status;
mod status_page;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tokio::net::TcpListener;

use crate::health::Health;

/// Binds the address, and returns the task that serves it.
pub async fn listen(address: SocketAddr, health: Arc<Health>) -> anyhow::Result<impl Future<Output = ()>> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; change http.listen"))?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    let routes = Router::new()
        .route("/", get(async |State(health): State<Arc<Health>>| status_page::respond(&health.snapshot())))
        .route("/status.json", get(async |State(health): State<Arc<Health>>| status::respond(&health.snapshot())))
        // A task that dies ends the process, so a process that answers would gain nothing from a restart.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .with_state(health);
    Ok(async move {
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "the HTTP listener failed");
        }
    })
}

async fn readyz(State(health): State<Arc<Health>>) -> impl IntoResponse {
    match health.state().readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

async fn metrics(State(health): State<Arc<Health>>) -> impl IntoResponse {
    let text = health.metrics.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok::<_, StatusCode>(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
