//! SIGHUP, and `dispatch.paused`.

use std::{collections::HashMap, fs, path::PathBuf, time::Duration};

use serde_json::Value;
use testkit::{Database, FakeWebhook, Gate, Proxy, Push, RelayCommand, Reply, ReservedPort, Status, eventually};

use crate::{
    commands::doctor::doctor,
    outbox::{Outbox, SECRET, body, refusal, shipped},
    probes::wait_for_polls,
    support::{relay, stack},
};

/// A relay whose whole configuration, but for the database, is in a file that the test rewrites.
struct Setting {
    outbox: Outbox,
    command: RelayCommand,
}

impl Setting {
    async fn new(more: &str) -> Self {
        let outbox = Outbox::new().await;
        let command = relay().without_fcm().database(&outbox.db).config(outbox.write_file("relay.toml", ""));
        let setting = Self { outbox, command };
        setting.write(more);
        setting
    }

    /// `more` comes first, so it may have keys such as `dispatch.paused`.
    fn write(&self, more: &str) -> PathBuf {
        let hook = format!("[webhooks.default]\nurl = '{}'\nsecrets = ['{SECRET}']", self.outbox.hook.url());
        self.outbox.write_file("relay.toml", &format!("database.time_zone = 'UTC'\n{more}\n{hook}"))
    }
}

#[tokio::test]
async fn reloads_in_the_middle_of_an_ordered_backlog_lose_double_and_reorder_nothing() {
    const ROWS: usize = 1500;
    for hold in ["'50ms'", "0"] {
        let setting = Setting::new(&format!("dispatch.hold = {hold}")).await;
        let Setting { outbox, command } = &setting;
        outbox.hook.always(Reply::ok().after(Duration::from_millis(10)));
        outbox.insert_many(ROWS, "payload, ordering_key", "n, IF(n % 3 = 0, NULL, n % 20)").await;
        let relay = command.start().await;

        for count in (100..ROWS).step_by(200) {
            outbox.hook.wait_for_requests(count).await;
            assert!(relay.reload().await.contains("reloaded"));
        }

        outbox.wait_for_count("status = 'SENT' AND retry_count = 0", ROWS).await;
        let (mut numbers, mut last_of_key) = (Vec::new(), HashMap::new());
        for number in outbox.bodies().iter().map(|body| body.parse::<usize>().unwrap()) {
            assert!(number % 3 == 0 || last_of_key.insert(number % 20, number) < Some(number), "{number} came late");
            numbers.push(number);
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..ROWS));
        assert!(relay.terminate().await.success());
    }
}

#[tokio::test]
async fn a_request_that_hangs_holds_up_no_reload_and_its_result_still_counts() {
    let (setting, gate) = (Setting::new("dispatch.timeout = '2m'\ndispatch.lease = '5m'").await, Gate::closed());
    let Setting { outbox, command } = &setting;
    outbox.hook.reply_next([Reply::ok().held_by(&gate)]);
    let relay = command.start().await;
    let slow = outbox.insert("payload = 'slow'").await;
    outbox.hook.wait_for_requests(1).await;

    relay.reload().await;

    outbox.wait_for_status(outbox.insert("payload = 'quick'").await, "SENT").await;
    gate.open();
    outbox.wait_for_status(slow, "SENT").await;
    assert_eq!(outbox.bodies(), ["slow", "quick"]);
    relay.wait_for_metric("dispatch_total", &[("outcome", "sent")], 2.0).await;
}

#[tokio::test]
async fn a_new_template_and_a_new_key_are_in_use_after_a_reload_and_the_log_and_doctor_name_the_key() {
    let (stack, folder) = (stack().await, testkit::scratch_dir());
    let (templates, key) = (folder.path().join("templates.toml"), folder.path().join("key.json"));
    fs::copy(shipped("config/rental-templates.toml"), &templates).unwrap();
    fs::copy(stack.fcm.key_file_with("private_key_id", "revoked"), &key).unwrap();
    let command =
        stack.relay().set("message.templates", templates.display()).set("fcm.credentials_file", key.display());
    let relay = command.start().await;
    relay.wait_for_log(r#"key_id="revoked""#).await;
    let id = stack.db.commit(Push::to(stack.db.add_member("token").await).kind("NEW_KIND")).await;
    assert!(relay.wait_for_problem("fcm", "ConfigurationIncomplete").await.contains("Add their templates"));

    fs::write(&templates, "[NEW_KIND]\ntitle = 'new'").unwrap();
    fs::copy(stack.fcm.key_file(), &key).unwrap();
    relay.reload().await;

    assert_eq!(stack.db.wait_for_status(id, Status::Sent).await.retry_count, 0);
    assert_eq!(stack.fcm.wait_for_request(id).await.data["title"], "new");
    let key_id = stack.fcm.key()["private_key_id"].take();
    relay.wait_for_log(&format!("key_id={key_id}")).await;
    doctor(&command).await.finds("ok", "key of fcm", key_id.as_str().unwrap());
}

#[tokio::test]
async fn a_result_that_waits_for_a_new_password_is_written_after_the_reload_and_not_sent_again() {
    let (setting, gate) = (Setting::new("").await, Gate::closed());
    let (outbox, proxy) = (&setting.outbox, Proxy::to(setting.outbox.db.server().address()));
    let password = outbox.write_file("password", Database::PASSWORD);
    let command = setting.command.clone().set("database.url", outbox.db.url_via(proxy.address()));
    let relay = command.set("database.password_file", password.display()).start().await;
    outbox.hook.always(Reply::ok().held_by(&gate));
    let id = outbox.insert("payload = 'a'").await;
    outbox.wait_for_count("retry_count = 1", 1).await;
    outbox.db.set_password("rotated").await;
    proxy.cut_all();
    relay.wait_for_metric("database_up", &[], 0.0).await;
    gate.open();
    relay.wait_for_metric("in_flight_requests", &[], 0.0).await;

    outbox.write_file("password", "rotated");
    relay.reload().await;

    assert_eq!(outbox.wait_for_status(id, "SENT").await.retry_count, 0);
    assert_eq!(outbox.bodies(), ["a"]);
    relay.wait_until_healthy().await;
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_cause_and_the_relay_goes_on_as_it_was() {
    let setting = Setting::new("").await;
    let Setting { outbox, command } = &setting;
    let relay = command.start().await;

    for (more, cause) in [
        ("dispatch.timeout = ", "line 2"),
        ("dispatch.paused = ['defualt']", "name one of default"),
        ("message.load = 'SELECT id, gone FROM outbox WHERE id IN (:ids)'", "message.load does not run"),
        ("message.load = 'SELECT id FROM outbox WHERE id IN (:ids)'", "selects no `payload`"),
        ("message.templates = 'absent.toml'", "cannot read"),
        ("history = {}", "outbox-relay migrate"),
        ("outbox.table = 'another'", "cannot change without a restart"),
    ] {
        setting.write(more);
        let ending = relay.reload().await;
        assert!(ending.contains("was refused") && ending.contains(cause), "{ending}");
        assert!(relay.wait_for_problem("Relay", "ReloadFailed").await.contains(cause));
        outbox.wait_for_status(outbox.insert("payload = 'a'").await, "SENT").await;
    }
    assert_eq!(relay.metric("reload_failed", &[]).await, 1.0);

    setting.write("log = { format = 'json', level = 'debug' }");
    relay.reload().await;
    relay.wait_for_log("log.format cannot change without a restart").await;
    assert!(!relay.logs().contains("DEBUG request ended"));
    outbox.insert("payload = 'a'").await;
    relay.wait_for_log("DEBUG request ended").await;
    relay.wait_until_healthy().await;
    assert_ne!(relay.status().await["reloaded_at"], Value::Null);
}

#[tokio::test]
async fn a_reload_changes_the_address_that_a_start_waits_for_but_not_the_database_that_is_in_use() {
    let (setting, nowhere) = (Setting::new("").await, ReservedPort::find());
    let url = setting.outbox.write_file("url", &setting.outbox.db.url_via(nowhere.address()));
    let relay = setting.command.clone().unset("database.url").set("database.url_file", url.display()).spawn(&["run"]);
    relay.wait_for_log("waiting for MySQL").await;

    setting.outbox.write_file("url", &setting.outbox.db.url().replace(Database::PASSWORD, "wrong"));
    assert!(relay.reload().await.contains("was refused"));
    setting.outbox.write_file("url", &setting.outbox.db.url());
    relay.reload().await;
    relay.wait_until_ready().await;

    setting.outbox.write_file("url", &Outbox::new().await.db.url());
    assert!(relay.reload().await.contains("cannot change without a restart"));
}

#[tokio::test]
async fn a_destination_that_is_down_still_gets_only_probes_after_a_reload() {
    let setting = Setting::new("").await;
    let Setting { outbox, command } = &setting;
    outbox.hook.always(Reply::status(503));
    outbox.insert_many(1500, "payload", "n").await;
    let relay = command.clone().set("log.level", "debug").start().await;
    relay.wait_for_problem("default", "DestinationDown").await;
    relay.wait_for_metric("in_flight_requests", &[], 0.0).await;
    let before = outbox.hook.requests().len();

    relay.reload().await;

    assert_eq!(relay.status().await["level"], "failing");
    wait_for_polls(&relay, 3).await;
    assert!(outbox.hook.requests().len() - before < 50);
    outbox.hook.always(Reply::ok());
    outbox.wait_for_count("status = 'SENT'", 1500).await;
}

#[tokio::test]
async fn a_paused_destination_gets_nothing_and_its_rows_keep_their_retries_and_their_order() {
    let (setting, partner) = (Setting::new("").await, FakeWebhook::start());
    let Setting { outbox, command } = &setting;
    let write = |paused: &str| {
        let hook = format!("webhooks.partner = {{ url = '{}', sign = false }}", partner.url());
        setting.write(&format!("dispatch = {{ destination = 'default', paused = [{paused}] }}\n{hook}"));
    };
    let relay = command.start().await;
    write("'Partner'");
    relay.reload().await;

    outbox.insert_many(5000, "payload, destination, ordering_key", "n, 'partner', IF(n < 50, 'k', NULL)").await;
    let behind = outbox.insert("payload = 'behind', ordering_key = 'k'").await;
    outbox.wait_for_status(outbox.insert("payload = 'other'").await, "SENT").await;

    outbox.wait_for_error(behind, "BLOCKED").await;
    assert!(relay.wait_for_problem("partner", "DestinationPaused").await.contains("dispatch.paused"));
    assert_eq!(relay.metric("destination_paused_by_config", &[("destination", "partner")]).await, 1.0);
    doctor(command).await.finds("warning", "destination partner", "paused");
    assert_eq!((partner.requests().len(), outbox.count("status = 'PENDING' AND retry_count = 0").await), (0, 5001));

    let expiring = outbox.insert("payload = '0', destination = 'partner', expires_at = NOW(6)").await;
    write("");
    relay.reload().await;
    assert!(outbox.wait_for_status(expiring, "EXPIRED").await.last_error.ends_with("the destination was paused"));
    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 5002).await;
    let keyed = partner.requests().into_iter().map(|request| body(&request).parse::<usize>().unwrap());
    assert_eq!(keyed.filter(|number| *number < 50).collect::<Vec<_>>(), Vec::from_iter(0..50));

    setting.write("");
    relay.reload().await;
    let gauge = async || relay.metrics().await.get("destination_paused", &[("destination", "partner")]);
    eventually("a removed destination has no gauge", async || gauge().await.is_none()).await;
    setting.write("dispatch.paused = ['partner']");
    assert!(refusal(command).await.contains("there is no destination"));
}
