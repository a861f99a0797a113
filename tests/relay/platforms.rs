//! FCM's fields for Android, iOS and the web, from a template or from the writer.

use std::fs;

use mysql_async::prelude::Queryable;
use serde_json::{Value, json};
use testkit::{FakeFcm, RelayCommand, Reply, Status};

use crate::{
    commands::doctor::doctor,
    outbox::{Outbox, documented, money_for, refusal, shipped, transfers},
    support::stack,
};

const LOAD: &str = "SELECT id, kind, payload, recipient AS token, dedupe_key AS locale, ordering_key AS topic, \
                    headers AS fcm_message FROM outbox WHERE id IN (:ids)";

struct Setup {
    outbox: Outbox,
    fcm: FakeFcm,
    command: RelayCommand,
}

impl Setup {
    async fn with_templates(templates: &str) -> Self {
        let (outbox, fcm, command) = transfers().await;
        let file = outbox.write_file("templates.toml", templates);
        let command = command.set("message.templates", file.display()).set("message.load", LOAD);
        let clear = "UPDATE outbox SET recipient = NULL WHERE id = :id AND recipient = :token";
        Self { outbox, fcm, command: command.set("fcm.clear_token", clear) }
    }

    async fn insert(&self, column: &str, json: &Value, others: &str) -> u64 {
        let mut conn = self.outbox.db.conn().await;
        conn.exec_drop(format!("INSERT INTO outbox SET {column} = ?, {others}"), (json.to_string(),)).await.unwrap();
        conn.last_insert_id().unwrap()
    }

    /// The message that FCM accepted.
    async fn sent(&self, id: u64) -> Value {
        self.outbox.wait_for_status(id, "SENT").await;
        self.fcm.accepted().pop().unwrap().message()
    }

    async fn error(&self, id: u64) -> String {
        self.outbox.wait_for_status(id, "FAILED").await.last_error
    }
}

fn assert_is_seen_and_heard_everywhere(message: &Value) {
    assert!(message["notification"]["title"].is_string() && message["data"]["link"].is_string(), "{message}");
    assert_eq!(message["android"]["notification"]["sound"], "default");
    assert_eq!(message["android"]["priority"], "HIGH");
    assert_eq!(message["apns"]["payload"], json!({"aps": {"sound": "default"}}));
    assert_eq!(message["apns"]["headers"]["apns-push-type"], "alert");
    assert_eq!(message["apns"]["headers"]["apns-priority"], "10");
    assert!(message["webpush"]["fcm_options"]["link"].is_string() && message["webpush"]["headers"]["TTL"].is_string());
}

#[tokio::test]
async fn the_shipped_templates_show_a_notification_with_a_sound_and_a_link() {
    let (outbox, fcm, command) = transfers().await;
    let _relay = command.start().await;
    assert_is_seen_and_heard_everywhere(&fcm.wait_for_request(outbox.insert(&money_for(1)).await).await.message());

    let stack = stack().await;
    let text = fs::read_to_string(shipped("config/rental-templates.toml")).unwrap();
    let example: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("#   ")).collect();
    let file = outbox.write_file("rental.toml", &(text.clone() + &example.join("\n")));
    let _relay = stack.relay().set("message.templates", file.display()).start().await;
    let id = stack.db.push(stack.db.add_member("token").await).await;
    assert_is_seen_and_heard_everywhere(&stack.fcm.wait_for_request(id).await.message());
}

#[tokio::test]
async fn a_template_sets_each_platforms_fields_and_a_value_stays_one_string() {
    let setup = Setup::with_templates(&documented("fcm.md", "toml", "[NEW_COMMENT]")).await;
    let _relay = setup.command.start().await;
    let text = "\"}, \"badge\": 9, \\ {{ 1 }}\n";
    let payload = json!({"post": 17, "author": text, "text": text, "unread": 3});

    let id = setup.insert("payload", &payload, "kind = 'NEW_COMMENT', recipient = 'phone'").await;

    let mut message = setup.sent(id).await;
    assert_eq!(message["notification"], json!({"title": text, "body": text}));
    assert_eq!(message["apns"]["payload"]["aps"], json!({"badge": 3, "sound": "default", "thread-id": "post-17"}));
    let android =
        json!({"priority": "HIGH", "ttl": "3600s", "notification": {"channel_id": "comments", "sound": "default"}});
    assert_eq!(message["android"], android);
    assert_eq!(message["webpush"]["fcm_options"]["link"], "https://app.example.com/posts/17");
    assert!(message["data"]["outbox_id"].as_str().unwrap().starts_with("1-"));

    let preview = setup.command.output(&["preview", "1", "--json"]).await.expect_success().json();
    let shown = &preview["json"]["message"];
    for changing in ["/token", "/webpush/headers/TTL", "/apns/headers/apns-expiration"] {
        *message.pointer_mut(changing).unwrap() = shown.pointer(changing).unwrap().clone();
    }
    assert_eq!(*shown, message);

    let payload = json!({"post": 1, "author": "", "text": "", "unread": "many"});
    let error = setup.error(setup.insert("payload", &payload, "kind = 'NEW_COMMENT', recipient = 'phone'").await).await;
    assert!(
        error.contains("apns.payload.aps.badge has a value that FCM does not take; make it a whole number"),
        "{error}"
    );
}

#[tokio::test]
async fn the_relays_own_fields_suit_each_type_of_message_and_give_way_to_the_templates() {
    let cases = [
        ("notification = { title = 't', image = 'https://i' }", "/apns/payload/aps", json!({"mutable-content": 1})),
        ("apns.payload.aps.badge = 0", "/apns/headers/apns-push-type", json!("alert")),
        ("apns.headers.apns-push-type = 'voip'", "/apns/headers/apns-priority", json!("10")),
        ("android = { Priority = 'normal', ttl = '60s' }", "/android", json!({"priority": "NORMAL", "ttl": "60s"})),
        ("android.notification.channelId = 'c'", "/android/notification", json!({"channel_id": "c"})),
        ("webpush.headers = { ttl = 5, urgency = 'low' }", "/webpush/headers", json!({"TTL": "5", "Urgency": "low"})),
        ("android_v2.background_sync = {}", "/android_v2/background_sync", json!({})),
        ("apns.payload.own = { a = [1, true] }", "/apns/payload/own", json!({"a": [1, true]})),
        ("fcm_options.analytics_label = 'l'", "/fcm_options", json!({"analytics_label": "l"})),
        ("android.data.only = 'here'", "/android/data/outbox_id", json!("10")),
    ];
    let templates: Vec<_> = cases.iter().enumerate().map(|(n, case)| format!("[K{n}]\n{}\n", case.0)).collect();
    let setup = Setup::with_templates(&templates.concat()).await;
    let _relay = setup.command.clone().set("message.unique_ids", false).start().await;

    for (n, (template, path, expected)) in cases.iter().enumerate() {
        let id = setup.outbox.insert(&format!("payload = '', kind = 'K{n}', recipient = 'phone'")).await;
        assert_eq!(setup.sent(id).await.pointer(path), Some(expected), "{template}");
    }
}

#[tokio::test]
async fn a_misspelt_or_mistyped_field_stops_the_start_and_is_named() {
    for (line, named) in [
        ("android.notification.chanel_id = 'c'", "K.android.notification.chanel_id"),
        ("andriod.priority = 'high'", "K.andriod"),
        ("apns.payload.aps.bagde = '{{ id }}'", "K.apns.payload.aps.bagde"),
        (
            "apns.payload.aps.badge = 'one'",
            "K.apns.payload.aps.badge has a value that FCM does not take; make it a whole number",
        ),
        ("webpush.fcm_options.url = 'u'", "K.webpush.fcm_options.url"),
        ("android.priority = 'urgent'", "one of: NORMAL, HIGH"),
        ("apns.payload.asp.alert = 'Hi'", "K.apns.payload has no `aps`"),
        ("apns.payload.sound = 'default'", "K.apns.payload has no `aps`"),
        ("android.data.from = 'x'", "reserved"),
    ] {
        let error = refusal(&Setup::with_templates(&format!("[K]\n{line}")).await.command).await;
        assert!(error.contains(named), "{error}");
    }
}

#[tokio::test]
async fn doctor_gives_the_fix_for_a_wrong_template() {
    for (line, named, fix) in [
        ("android.priority = 'urgent'", "K.android.priority", "make it one of: NORMAL, HIGH"),
        ("title = '{{ id'", "K.title", "correct its Jinja syntax"),
    ] {
        let setup = Setup::with_templates(&format!("[K]\n{line}")).await;
        assert_eq!(doctor(&setup.command).await.finds("error", "templates", named), fix);
    }
}

#[tokio::test]
async fn a_writer_supplies_the_whole_message() {
    let setup = Setup::with_templates("[K]\ntitle = 'unused'").await;
    let _relay = setup.command.start().await;
    let write = async |message: Value| setup.insert("headers", &message, "payload = ''").await;

    let android = json!({"collapseKey": "c", "notification": {"sound": "bell"}});
    let message = json!({"condition": "'a' in topics", "notification": {"title": "t"}, "android": android});
    let sent = setup.sent(write(json!({"message": message})).await).await;
    assert_eq!((&sent["condition"], &sent["notification"]), (&message["condition"], &message["notification"]));
    assert_eq!((&sent["android"]["collapse_key"], &sent["android"]["priority"]), (&json!("c"), &json!("HIGH")));
    assert!(sent["data"]["outbox_id"].is_string() && sent["android"]["ttl"].is_string());

    let id = write(json!({"token": "a-writers-own-token", "data": {"outbox_id": "mine"}})).await;
    assert_eq!(setup.sent(id).await["data"], json!({"outbox_id": "mine"}));
    assert!(!setup.command.output(&["preview", "2"]).await.expect_success().stdout.contains("a-writers-own"));

    for (message, reason) in [
        (json!({"data": {}}), "NO_TOKEN"),
        (json!({"token": "t", "topic": "news"}), "only one of"),
        (json!({"token": "t", "android": "high"}), "fcm_message.android has a value"),
        (json!({"token": "t", "andriod": {}}), "INVALID_ARGUMENT"),
    ] {
        let error = setup.error(write(message).await).await;
        assert!(error.contains(reason), "{error}");
    }
}

#[tokio::test]
async fn a_null_takes_the_else_branch_and_printing_it_names_the_variable() {
    let templates =
        "[IF]\ntitle = \"{% if locale == 'en' %}Hello{% else %}안녕{% endif %}\"\n[PRINT]\ntitle = '{{ locale }}'";
    let setup = Setup::with_templates(templates).await;
    let _relay = setup.command.start().await;
    let insert = async |kind| setup.outbox.insert(&format!("payload = '', recipient = 'phone', kind = '{kind}'")).await;

    assert_eq!(setup.sent(insert("IF").await).await["data"]["title"], "안녕");
    let error = setup.error(insert("PRINT").await).await;
    assert!(error.contains("`locale`"), "{error}");
}

#[tokio::test]
async fn a_topic_loses_its_prefix_and_takes_half_of_what_a_device_does() {
    let setup = Setup::with_templates("[K]\ntext = '{{ payload }}'").await;
    let _relay = setup.command.start().await;
    let insert = async |size: usize, to| setup.insert("payload", &json!("x".repeat(size)), to).await;
    let topic = "kind = 'K', ordering_key = '/topics/news'";

    assert_eq!(setup.sent(insert(2000, topic).await).await["topic"], "news");
    assert!(setup.error(insert(3000, topic).await).await.contains("2048 for a topic"));
    setup.sent(insert(3000, "kind = 'K', recipient = 'phone'").await).await;
    assert!(setup.fcm.refusals().is_empty());
}

#[tokio::test]
async fn a_token_that_fcm_calls_invalid_is_cleared_only_once_others_are_accepted() {
    let stack = stack().await;
    stack.fcm.always_reply_to("garbage", Reply::invalid_field("message.token"));
    stack.fcm.always_reply_to("fine", Reply::invalid_field("message.data"));
    let (garbage, fine) = (stack.db.add_member("garbage").await, stack.db.add_member("fine").await);
    let _relay = stack.relay().start().await;

    let end = async |member, status| stack.db.wait_for_status(stack.db.push(member).await, status).await;

    assert!(end(garbage, Status::Failed).await.error().starts_with("INVALID_ARGUMENT"));
    assert_eq!(stack.db.token_of(garbage).await.as_deref(), Some("garbage"));

    for member in stack.db.add_members(3).await {
        end(member, Status::Sent).await;
    }
    end(garbage, Status::Failed).await;
    end(fine, Status::Failed).await;
    assert_eq!((stack.db.token_of(garbage).await, stack.db.token_of(fine).await), (None, Some("fine".into())));
}
