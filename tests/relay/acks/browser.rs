//! The documented service worker, in a real browser.

use serde_json::{Value, json};
use testkit::{FakeWebhook, Reply, eventually};

use super::{Device, Setting, counted};
use crate::{chromium::Chromium, outbox::documented};

const PAGE: &str = "<script>navigator.serviceWorker.register('/worker.js')</script>";

/// Opens a page, and returns its session and the registration of its service worker, once that is active.
async fn open(chromium: &mut Chromium, url: &str) -> (Value, Value) {
    let session = chromium.new_tab().await;
    chromium.call(Some(&session), "ServiceWorker.enable", json!({})).await;
    chromium.call(Some(&session), "Page.navigate", json!({ "url": url })).await;
    let is_active = |event: &Value| {
        let worker = &event["params"]["versions"][0];
        worker["status"] == "activated" && worker["scriptURL"].as_str().is_some_and(|script| script.starts_with(url))
    };
    (session, chromium.receive(is_active).await["params"]["versions"][0]["registrationId"].take())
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
    let (session, registration) = open(&mut chromium, &origin).await;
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
    assert_eq!(chromium.evaluate(&session, &script).await, 204);
}
