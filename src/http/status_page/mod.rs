//! The read-only page at `/`. It is drawn from the metrics alone, so it never waits on MySQL.

mod plot;
mod sample;
mod view;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use aws_lc_rs::digest;
use axum::{
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use minijinja::{Environment, UndefinedBehavior, Value};
use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;

use self::sample::Sample;
use crate::metrics::Metrics;

const WINDOW: Duration = Duration::from_secs(600);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const STYLE: &str = include_str!("page.css");

pub struct StatusPage {
    metrics: Arc<Metrics>,
    history: Mutex<VecDeque<Sample>>,
}

impl StatusPage {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let history = Mutex::new([Sample::of(&metrics)].into());
        Self { metrics, history }
    }

    /// Samples the metrics until the future is dropped.
    pub async fn keep_history(&self) {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        loop {
            ticks.tick().await;
            let sample = Sample::of(&self.metrics);
            let mut history = self.history.lock();
            history.retain(|earlier| earlier.at.elapsed() < WINDOW);
            history.push_back(sample);
        }
    }

    pub fn respond(&self) -> Response {
        let style_hash = BASE64_STANDARD.encode(digest::digest(&digest::SHA256, STYLE.as_bytes()));
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        );
        let headers = [
            (header::CONTENT_SECURITY_POLICY, policy.as_str()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        match self.render() {
            Ok(page) => (headers, Html(page)).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }

    fn render(&self) -> Result<String, minijinja::Error> {
        let view = view::describe(self.history.lock().make_contiguous(), &Sample::of(&self.metrics));
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.add_global("style", Value::from_safe_string(STYLE.into()));
        // The name's ending turns on HTML escaping.
        templates.render_named_str("page.html", include_str!("page.html"), view)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::Cause;

    #[test]
    fn markup_in_a_name_stays_text() {
        let metrics = Arc::new(Metrics::new().unwrap());
        let page = StatusPage::new(metrics.clone());
        let destination = metrics.destination("<script>\"&");
        destination.paused.set(1);
        destination.failures(Cause::Timeout).inc();

        let html = page.render().unwrap();

        assert_eq!(html.matches("&lt;script&gt;&quot;&amp;").count(), 3, "{html}");
        assert!(!html.contains("<script"));
    }

    #[test]
    fn latency_covers_every_destination_and_only_the_window() {
        let metrics = Arc::new(Metrics::new().unwrap());
        let destinations = ["a", "b"].map(|name| metrics.destination(name));
        destinations[0].delivery_latency.observe(500.0);
        let page = StatusPage::new(metrics);
        for (destination, seconds) in [(0, 0.006), (0, 0.007), (1, 0.008), (1, 0.009), (1, 0.2)] {
            destinations[destination].delivery_latency.observe(seconds);
        }

        let html = page.render().unwrap();

        assert!(html.contains("<dd>8.1 ms</dd><dd>p99: 243 ms</dd>"), "{html}");
    }
}
