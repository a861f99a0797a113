//! The documented service worker, in a real browser.

use std::{
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::{FakeWebhook, PATIENCE, Process, Reply, eventually, scratch_dir};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use super::{Device, Setting, counted};
use crate::outbox::documented;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe";
const PAGE: &str = "<script>navigator.serviceWorker.register('/worker.js')</script>";

/// The `chromium` on PATH, spoken to in the DevTools protocol.
struct Chromium {
    pipe: BufReader<UnixStream>,
    _process: Process,
    _profile: TempDir,
}

impl Chromium {
    fn start() -> Self {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let profile = scratch_dir();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        let mut command = Command::new("/bin/sh");
        // Chromium reads commands from descriptor 3, and answers on 4.
        command.args(["-c", r#"exec chromium "$@" 3<&1 4>&1 >&2"#, "chromium"]).stdout(OwnedFd::from(theirs));
        command.args(FLAGS.split(' ')).args(is_root.then_some("--no-sandbox"));
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1").arg("--log-level=3");
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        ours.set_nonblocking(true).unwrap();
        let pipe = BufReader::new(UnixStream::from_std(ours).unwrap());
        Self { pipe, _process: Process::spawn(&mut command).unwrap(), _profile: profile }
    }

    async fn send(&mut self, session: Option<&Value>, method: &str, params: Value) {
        let mut command = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = session {
            command["sessionId"] = session.clone();
        }
        self.pipe.write_all(format!("{command}\0").as_bytes()).await.unwrap();
    }

    /// The first message from here on that is `wanted`.
    async fn receive(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let mut bytes = Vec::new();
            tokio::time::timeout(PATIENCE, self.pipe.read_until(0, &mut bytes)).await.expect("a message").unwrap();
            assert_eq!(bytes.pop(), Some(0), "chromium has exited, or is not on PATH");
            let message: Value = serde_json::from_slice(&bytes).unwrap();
            assert!(message["error"].is_null(), "{message}");
            if wanted(&message) {
                return message;
            }
        }
    }

    async fn call(&mut self, session: Option<&Value>, method: &str, params: Value) -> Value {
        self.send(session, method, params).await;
        self.receive(|message| message.get("result").is_some()).await["result"].take()
    }

    /// Opens a page, and returns its session and the registration of its service worker, once that is active.
    async fn open(&mut self, url: &str) -> (Value, Value) {
        let target = self.call(None, "Target.createTarget", json!({ "url": "about:blank" })).await["targetId"].take();
        let attach = json!({ "targetId": target, "flatten": true });
        let session = self.call(None, "Target.attachToTarget", attach).await["sessionId"].take();
        self.call(Some(&session), "ServiceWorker.enable", json!({})).await;
        self.call(Some(&session), "Page.navigate", json!({ "url": url })).await;
        let is_active = |event: &Value| {
            let worker = &event["params"]["versions"][0];
            worker["status"] == "activated"
                && worker["scriptURL"].as_str().is_some_and(|script| script.starts_with(url))
        };
        (session, self.receive(is_active).await["params"]["versions"][0]["registrationId"].take())
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn the_documented_service_worker_confirms_a_push_in_chromium_and_tries_again_after_a_refusal() {
    let (setting, site) = (Setting::new().await, FakeWebhook::start());
    let origin = format!("http://{}", site.address());
    let relay = setting.command.clone().set("acks.allowed_origins", json!([origin])).start().await;
    let listener = format!("http://{}", Device::of(&relay).await.address);
    let worker = documented("acks.md", "js", "push").replace("https://acks.example.com", &listener);
    assert!(worker.contains(&listener));
    site.script(move |request| match request.uri.path() {
        "/worker.js" => Reply::ok().header("content-type", "text/javascript").body(worker.clone()),
        _ => Reply::ok().header("content-type", "text/html").body(PAGE),
    });
    let mut chromium = Chromium::start();
    let (session, registration) = chromium.open(&origin).await;
    let (id, receipt) = setting.push().await;
    let message = json!({ "from": "1", "data": setting.fcm.wait_for_request(id).await.data }).to_string();

    setting.outbox.db.execute("RENAME TABLE outbox_receipts TO away").await;
    for data in ["not JSON", r#"{"data": {}}"#, &message] {
        let push = json!({ "origin": origin, "registrationId": registration, "data": data });
        chromium.call(Some(&session), "ServiceWorker.deliverPushMessage", push).await;
    }
    eventually("the first try is refused", async || counted(&relay, "refused").await > 0.0).await;
    setting.outbox.db.execute("RENAME TABLE away TO outbox_receipts").await;

    relay.wait_for_metric("acks_total", &[("result", "confirmed")], 1.0).await;
    assert_eq!((setting.recorded().await, counted(&relay, "invalid").await), (1, 0.0));

    // The snippet needs no preflight. A request with this header does, and its answer must be readable.
    let request = json!({ "method": "POST", "body": receipt, "headers": { "Content-Type": "application/json" } });
    let script = format!("fetch('{listener}/ack', {request}).then((reply) => reply.status)");
    let evaluate = json!({ "expression": script, "awaitPromise": true });
    assert_eq!(chromium.call(Some(&session), "Runtime.evaluate", evaluate).await["result"]["value"], 204);
}
