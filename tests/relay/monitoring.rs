//! The health check, replication lag, the alerts, the dashboard, and their docs.

use std::{
    collections::BTreeSet,
    fs,
    process::{Command, Stdio},
    time::Duration,
};

use outbox_relay::row::Cause;
use serde_json::Value;
use testkit::{Mysql, Process, Proxy, Push, Relay, Reply, ReservedPort, Stack, Status, Wait, eventually, scratch_dir};

use crate::support::{stack, stack_on};

const ALERTS: &str = include_str!("../../deploy/prometheus/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../deploy/prometheus/alerts.test.yml");
const PROMETHEUS_CONFIG: &str = include_str!("../../deploy/prometheus/prometheus.yml");
const DASHBOARD: &str = include_str!("../../deploy/grafana/dashboards/outbox-relay.json");
const RUNBOOK: &str = include_str!("../../docs/runbook.md");
const REFERENCE: &str = include_str!("../../docs/monitoring.md");

const HOUR: Duration = Duration::from_secs(3600);

/// The rest of each line that starts with `prefix`.
fn after<'a>(prefix: &str, text: &'a str) -> Vec<&'a str> {
    text.lines().filter_map(|line| line.trim().strip_prefix(prefix)).collect()
}

#[test]
fn every_alert_has_a_test_and_links_to_its_runbook_entry() {
    let alerts = after("- alert: ", ALERTS);
    assert!(!alerts.is_empty());
    assert_eq!(alerts, after("### ", RUNBOOK));
    let anchors: Vec<_> = alerts.iter().map(|alert| alert.to_lowercase()).collect();
    assert_eq!(anchors, after("runbook: docs/runbook.md#", ALERTS));
    for alert in alerts {
        assert!(ALERT_TESTS.contains(&format!("alertname={alert:?}")), "no case fires {alert}");
    }
}

#[test]
fn the_runbook_explains_every_cause() {
    let (_, table) = RUNBOOK.split_once("## Causes").unwrap();
    let explained: BTreeSet<_> = after("| `", table).iter().filter_map(|row| row.split('`').next()).collect();
    assert_eq!(explained, Cause::ALL.iter().map(|cause| cause.code()).collect());
}

#[tokio::test]
async fn the_metrics_reference_lists_exactly_what_the_relay_exports() {
    let stack = stack().await;
    let scrape = stack.relay().start().await.metrics().await.text;

    let exported: BTreeSet<_> =
        after("# TYPE outbox_relay_", &scrape).iter().filter_map(|line| line.split_once(' ')).collect();
    let (_, tables) = REFERENCE.split_once("## Metrics").unwrap();
    let name_and_type = |row| {
        let (name, cells) = str::split_once(row, "` | ")?;
        Some((name, cells.split(' ').next()?))
    };
    assert_eq!(exported, after("| `", tables).into_iter().filter_map(name_and_type).collect());
}

/// The relay with a proxy before its MySQL.
pub async fn proxied(stack: &Stack) -> (Relay, Proxy) {
    let proxy = Proxy::to(stack.db.server().address());
    let relay = stack.relay().set("database.url", stack.db.url_via(proxy.address())).start().await;
    (relay, proxy)
}

async fn wait_for_lag(relay: &Relay, description: &str, condition: impl Fn(f64) -> bool) {
    eventually(description, async || condition(relay.metric("replication_lag_seconds", &[]).await)).await;
}

#[tokio::test]
async fn lag_is_near_zero_long_after_the_last_commit() {
    // Other tests' commits would reach this stream on the shared server.
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let relay = stack.relay().start().await;
    let id = stack.db.push(stack.db.add_member("token-1").await).await;
    stack.db.wait_for_status(id, Status::Sent).await;

    tokio::time::sleep(Duration::from_secs(4)).await;

    // A lag that counted from the last commit could only grow from here.
    wait_for_lag(&relay, "the lag is near 0", |lag| lag < 0.5).await;
    assert_eq!(relay.metric("binlog_connected", &[]).await, 1.0);
}

#[tokio::test]
async fn lag_grows_while_the_stream_is_silent_or_down_and_falls_when_it_is_back() {
    let stack = stack().await;
    let (relay, proxy) = proxied(&stack).await;
    for fault in [Proxy::stall_all, Proxy::refuse] {
        fault(&proxy);
        wait_for_lag(&relay, "the lag grows", |lag| lag > 3.0).await;
        proxy.resume();
        wait_for_lag(&relay, "the lag falls", |lag| lag < 1.0).await;
    }
}

#[tokio::test]
async fn health_succeeds_while_the_relay_runs_even_without_mysql() {
    let stack = stack().await;
    let (relay, proxy) = proxied(&stack).await;
    let port = relay.address().await.port();
    // As in a container. The check itself goes to loopback.
    let check = stack.relay().set("http.listen", format!("0.0.0.0:{port}"));
    proxy.refuse();
    relay.wait_for_metric("database_up", &[], 0.0).await;

    check.output(&["health"]).await.expect_success();

    relay.freeze();
    let output = check.output(&["health"]).await;
    assert_eq!(output.code, Some(1));
    assert!(output.stderr.contains(&format!("127.0.0.1:{port}/healthz")), "{output:?}");
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

#[test]
#[ignore = "needs Prometheus; .ci/run runs it"]
fn the_alert_rules_pass_their_promtool_tests() {
    let mut promtool = Command::new("promtool");
    promtool.args(["test", "rules", "deploy/prometheus/alerts.test.yml"]);
    assert!(promtool.status().expect("promtool on PATH").success());
}

/// A real Prometheus with the shipped configuration, but for its targets and a quicker pace.
struct Prometheus {
    _process: Process,
    _folder: tempfile::TempDir,
    port: ReservedPort,
}

impl Prometheus {
    async fn scraping(relays: &[Relay; 2]) -> Self {
        let (folder, port) = (scratch_dir(), ReservedPort::find());
        let targets = format!(r#""{}", "{}""#, relays[0].address().await, relays[1].address().await);
        let config = PROMETHEUS_CONFIG.replace(r#""relay:9464""#, &targets).replace("15s", "1s");
        assert!(config.contains(&targets));
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();
        fs::write(folder.path().join("alerts.yml"), ALERTS).unwrap();
        let mut command = Command::new("prometheus");
        command.current_dir(&folder).stderr(Stdio::null());
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={}", port.address()));
        let process = Process::spawn(&mut command).expect("prometheus on PATH");
        let prometheus = Self { _process: process, _folder: folder, port };
        eventually("Prometheus is ready", async || {
            let response = client().get(prometheus.url("-/ready")).send().await;
            response.is_ok_and(|response| response.status().is_success())
        })
        .await;
        prometheus
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.port.address())
    }

    async fn data(request: reqwest::RequestBuilder) -> Value {
        let mut reply: Value = serde_json::from_str(&request.send().await.unwrap().text().await.unwrap()).unwrap();
        assert_eq!(reply["status"], "success", "{reply}");
        reply["data"].take()
    }

    async fn rules(&self) -> Vec<Value> {
        let data = Self::data(client().get(self.url("api/v1/rules"))).await;
        items(&data["groups"]).flat_map(|group| items(&group["rules"])).cloned().collect()
    }

    async fn query(&self, query: &str) -> Value {
        Self::data(client().post(self.url("api/v1/query")).form(&[("query", query)])).await["result"].take()
    }

    /// Whether the query gives a series whose value is a number.
    async fn has(&self, query: &str) -> bool {
        items(&self.query(query).await).any(|series| series["value"][1] != "NaN")
    }

    async fn wait_for(&self, query: &str) {
        eventually(&format!("Prometheus has {query}"), async || self.has(query).await).await;
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().expect("a list").iter()
}

/// The relay's series that a query selects, with `label=~"a|b"` spelled out as two selectors.
fn selectors(query: &str) -> Vec<String> {
    let words = query.split([' ', '\n', '(', ')', '[']).filter(|word| word.contains("outbox_relay"));
    let spell_out = |word: &str| match word.strip_suffix("\"}").and_then(|word| word.split_once("=~\"")) {
        Some((start, values)) => values.split('|').map(|value| format!("{start}={value:?}}}")).collect(),
        None => vec![word.to_owned()],
    };
    words.flat_map(spell_out).collect()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard =
        DASHBOARD.replace("$job", "outbox-relay").replace("$__rate_interval", "5m").replace("$__range", "1h");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
#[ignore = "needs Prometheus; .ci/run runs it"]
async fn every_query_of_the_rules_and_the_dashboard_works_on_a_real_prometheus() {
    let stack = stack().await;
    let members = stack.db.add_members(100).await;
    let command = stack.relay().set("retry.backoff", r#"["100ms"]"#);
    let relays = [command.start().await, command.start().await];
    let prometheus = Prometheus::scraping(&relays).await;
    prometheus.wait_for("sum(up) == 2").await;

    stack.fcm.always_reply_to("token-1", Reply::unregistered());
    let mut wait = Wait::default();
    while !prometheus.has(r#"sum(increase(outbox_relay_dispatch_total{outcome="sent"}[5m])) > 5000"#).await {
        stack.fcm.reply_to("token-2", [Reply::unavailable()]);
        stack.db.commit(Push::to_all(&members)).await;
        wait.pause("Prometheus has seen the load").await;
    }

    let queries = dashboard_queries();
    assert!(!queries.is_empty());
    for query in queries {
        prometheus.wait_for(&query).await;
    }
    let rules = prometheus.rules().await;
    assert_eq!(rules.len(), after("expr:", ALERTS).len());
    for rule in rules {
        assert_eq!(rule["health"], "ok", "{rule}");
        // A quiet alert gives nothing, and so does one with a misspelt name or label. Its parts tell which.
        for selector in selectors(rule["query"].as_str().unwrap()) {
            prometheus.wait_for(&selector).await;
        }
    }
    // A busy machine can make a scrape late, so an alert may be pending for a moment. None may last.
    prometheus.wait_for("absent(ALERTS)").await;
    for never in [r#"last_over_time(ALERTS{alertstate="firing"}[1h])"#, "min_over_time(outbox_relay_ready[1h]) == 0"] {
        assert_eq!(prometheus.query(never).await, serde_json::json!([]), "{never}, on a healthy outbox");
    }

    // Either relay may be the one that meets the fault.
    let wait_for_alert = async |name| {
        prometheus.wait_for(&format!("ALERTS{{alertname={name:?}}}")).await;
        let statuses = async || format!("{} {}", relays[0].status().await, relays[1].status().await);
        eventually(&format!("a status names {name}"), async || statuses().await.contains(name)).await;
    };
    stack.db.commit(Push::to(members[2]).aged(HOUR / 5)).await;
    wait_for_alert("OutboxRelayRowsExpiring").await;
    stack.db.commit(Push::to(members[2]).kind("A_NEW_KIND")).await;
    wait_for_alert("OutboxRelayConfigurationIncomplete").await;
    stack.db.commit(Push::to(members[2]).aged(9 * HOUR)).await;
    wait_for_alert("OutboxRelayTimeZoneWrong").await;
    stack.fcm.always(Reply::permission_denied());
    stack.db.push(members[2]).await;
    wait_for_alert("OutboxRelayCredentialsFailing").await;
    drop(relays);
    prometheus.wait_for(r#"ALERTS{alertname="OutboxRelayDown"}"#).await;
}
