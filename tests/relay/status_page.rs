//! The page at `/`.

use serde_json::{Value, json};
use testkit::{Push, Relay, Reply, ReservedPort, eventually, eventually_some};

use crate::{chromium::Chromium, monitoring::client, outbox::Outbox, support::stack};

async fn wait_for_page(relay: &Relay, text: &str) -> String {
    let page_with_text = async || Some(relay.get("/").await.1).filter(|page| page.contains(text));
    eventually_some(&format!("the status page shows {text}"), page_with_text).await
}

#[tokio::test]
async fn it_names_the_relay_counts_deliveries_explains_failures_and_shows_nothing_of_a_row() {
    let stack = stack().await;
    let members = stack.db.add_members(4).await;
    stack.fcm.always_reply_to("token-4", Reply::unregistered());
    let relay = stack.relay().start().await;

    stack.db.commit(Push::to_all(&members).values("private words")).await;

    wait_for_page(&relay, "<dt>Sent</dt><dd>3</dd>").await;
    wait_for_page(&relay, "<dt>Failed</dt><dd>1</dd>").await;
    wait_for_page(&relay, r#"<g class="main"><path d="M"#).await;
    let page = wait_for_page(&relay, "<h1>Delivering</h1>").await;
    let (pid, table) = (format!("{}</strong>", relay.pid()), format!("{}.notification_push_outbox", stack.db.name()));
    for text in ["<code>UNREGISTERED</code> at fcm", "FCM says that the token is dead", "<th>Attempts", &pid, &table] {
        assert!(page.contains(text), "no {text} in {page}");
    }
    assert!(!page.contains("private words") && !page.contains("token-"), "{page}");
}

#[tokio::test]
async fn it_loads_nothing_from_elsewhere_and_markup_in_a_name_stays_text() {
    let outbox = Outbox::new().await;
    let config = "database.time_zone = 'UTC'\n[webhooks.'<img>']\nurl = 'http://127.0.0.1:1'\nsign = false";
    let command = crate::support::relay().without_fcm().database(&outbox.db);
    let relay = command.config(outbox.write_file("relay.toml", config)).start().await;

    let response = client().get(format!("http://{}/", relay.address().await)).send().await.unwrap();

    let policy = response.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'; style-src 'sha256-") && !policy.contains("unsafe"), "{policy}");
    let page = response.text().await.unwrap();
    assert!(page.contains("&lt;img&gt;"));
    for outside in ["<img", "<link", "src=", "url(", "@import", "://"] {
        assert!(!page.contains(outside), "the page has {outside}");
    }
}

struct Tab(Chromium, Value);

impl Tab {
    async fn evaluate(&mut self, script: &str) -> Value {
        self.0.evaluate(&self.1, script).await
    }

    /// Waits until the visible text has all of `shown`, and not `hidden`.
    async fn wait_for(&mut self, shown: &[&str], hidden: &str) {
        eventually(&format!("the page shows {shown:?} and not {hidden:?}"), async || {
            let text = self.evaluate("document.body?.innerText ?? ''").await;
            let text = text.as_str().unwrap_or_default();
            shown.iter().all(|part| text.contains(part)) && !text.contains(hidden)
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn in_chromium_it_keeps_a_selection_fits_a_phone_and_goes_stale_through_a_freeze_and_a_restart() {
    let (outbox, port) = (Outbox::new().await, ReservedPort::find());
    outbox.hook.script(|request| if request.body.starts_with(b"bad") { Reply::status(422) } else { Reply::ok() });
    let command = outbox.relay().set("http.listen", port.address());
    let relay = command.start().await;
    let mut chromium = Chromium::start();
    let session = chromium.new_tab().await;
    let phone = json!({ "width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": false });
    chromium.call(Some(&session), "Emulation.setDeviceMetricsOverride", phone).await;
    chromium.call(Some(&session), "Page.navigate", json!({ "url": format!("http://{}/", port.address()) })).await;
    let mut tab = Tab(chromium, session);
    tab.wait_for(&["Delivering"], "Stale").await;

    let selected =
        tab.evaluate("getSelection().selectAllChildren(document.querySelector('strong')); `${getSelection()}`").await;
    outbox.insert_many(1194, "payload", "'bad'").await;
    tab.wait_for(&["Needs attention", "1,194 of 1194 rows failed"], "Stale").await;
    assert!(selected.as_str().unwrap().ends_with(&relay.pid().to_string()));
    assert_eq!(tab.evaluate("`${getSelection()}`").await, selected);
    let lines = "range = new Range(); range.selectNodeContents(document.querySelector('td + td')); range.getClientRects().length";
    assert_eq!(tab.evaluate(lines).await, 1);
    assert_eq!(tab.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);

    relay.freeze();
    tab.wait_for(&["Stale", "1,194"], "Delivering").await;
    relay.thaw();
    tab.wait_for(&["1,194"], "Stale").await;
    relay.terminate().await;
    tab.wait_for(&["Stale", "1,194"], "Delivering").await;
    let again = command.start().await;
    tab.wait_for(&["Delivering", &format!("/{}", again.pid())], "Stale").await;
}
