//! A real browser.

use std::{
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::{PATIENCE, Process, scratch_dir};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe";

/// The `chromium` on PATH, spoken to in the DevTools protocol.
pub struct Chromium {
    pipe: BufReader<UnixStream>,
    _process: Process,
    _profile: TempDir,
}

impl Chromium {
    pub fn start() -> Self {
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
    pub async fn receive(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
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

    pub async fn call(&mut self, session: Option<&Value>, method: &str, params: Value) -> Value {
        self.send(session, method, params).await;
        self.receive(|message| message.get("result").is_some()).await["result"].take()
    }

    /// Returns the session of an empty page.
    pub async fn new_tab(&mut self) -> Value {
        let target = self.call(None, "Target.createTarget", json!({ "url": "about:blank" })).await["targetId"].take();
        let attach = json!({ "targetId": target, "flatten": true });
        self.call(None, "Target.attachToTarget", attach).await["sessionId"].take()
    }

    pub async fn evaluate(&mut self, session: &Value, script: &str) -> Value {
        let evaluate = json!({ "expression": script, "awaitPromise": true });
        self.call(Some(session), "Runtime.evaluate", evaluate).await["result"]["value"].take()
    }
}
