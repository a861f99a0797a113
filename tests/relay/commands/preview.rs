//! `preview`.

use serde_json::json;
use testkit::{Push, Status};

use super::{assert_refused, run};
use crate::{
    outbox::{Outbox, transfers},
    support::stack,
};

const TOKEN: &str = "a-registration-token-of-some-length-WXYZ";

#[tokio::test]
async fn a_row_in_any_status_shows_the_request_that_goes_out_but_for_the_token() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member(TOKEN).await).values("우산, \"큰\" {{ 것 }}");
    let ids = stack.db.commit_all(&Status::ALL.map(|status| push.clone().status(status))).await;
    let before = stack.db.rows().await;

    let mut messages = Vec::new();
    for id in &ids {
        let output = run(&stack.relay(), &format!("preview {id} --json")).await.expect_success();
        assert!(!output.stdout.contains(TOKEN));
        messages.push(output.json()["json"]["message"].take());
    }
    let text = run(&stack.relay(), "preview 1").await.expect_success().stdout;

    assert!(text.contains(r#""token": "********WXYZ""#) && text.contains("우산"), "{text}");
    assert_eq!((stack.db.rows().await, stack.fcm.token_requests()), (before, 0));
    let _relay = stack.relay().start().await;
    let mut sent = stack.fcm.wait_for_request(ids[0]).await.message()["data"].take();
    for (id, message) in ids.iter().zip(&messages) {
        sent["outbox_id"] = id.to_string().into();
        assert_eq!(message["data"], sent);
    }
    assert_eq!(messages[3]["android"]["ttl"], "600s");
}

#[tokio::test]
async fn values_on_the_command_line_need_no_database_and_a_failure_gives_its_cause() {
    let stack = stack().await;
    let offline = stack.relay().unset("database.url");

    let preview =
        run(&offline, "preview --kind USER_RENTAL_APPROVED --values 우산 --json").await.expect_success().json();

    assert!(preview["json"]["message"]["data"]["body"].as_str().unwrap().starts_with("우산 "), "{preview}");
    let tokenless = stack.db.push(stack.db.add_member(None).await).await;
    assert_refused(&run(&stack.relay(), &format!("preview {tokenless}")).await, 4, "NO_TOKEN");
    for (line, code, hint) in [
        ("preview --kind NEW_KIND", 4, "NO_TEMPLATE"),
        ("preview --kind ADMIN_RENTAL_APPLY --values a,b", 4, "2 of the 4"),
        ("preview --kind USER_RENTAL_APPROVED --destination nowhere", 4, "NO_DESTINATION"),
        ("preview --column oops", 2, "NAME=VALUE"),
        ("preview 1 --kind NEW_KIND", 2, "cannot be used with"),
        ("preview", 2, "<ID>"),
    ] {
        assert_refused(&run(&offline, line).await, code, hint);
    }

    let (_outbox, _fcm, relay) = transfers().await;
    let line = r#"preview --kind MONEY_RECEIVED --payload {"sender":"Acme","amount":"5"} --column token=short"#;
    let text = run(&relay, line).await.expect_success().stdout;
    assert!(text.contains("Acme") && !text.contains("short"), "{text}");
}

#[tokio::test]
async fn a_webhooks_body_is_shown_byte_for_byte_and_not_posted() {
    let outbox = Outbox::new().await;
    let payload = r#"{"b": 1,  "a": "a-recipients-long-name"}"#;
    let id = outbox
        .insert(&format!(
            "payload = '{payload}', recipient = 'a-recipients-long-name', created_at = FROM_UNIXTIME(1800000000.5)"
        ))
        .await;

    let mut preview = run(&outbox.relay(), &format!("preview {id} --json")).await.expect_success().json();

    // `headers::` compares those with what is sent.
    preview.as_object_mut().unwrap().remove("headers");
    let expected = json!({ "destination": "default", "message_id": "1-1800000000500000", "body": payload, "json": { "a": "a-recipients-long-name", "b": 1 } });
    assert_eq!(preview, expected);
    assert!(run(&outbox.relay(), "preview 1").await.stdout.ends_with(&format!("\n{payload}\n")));
    assert!(outbox.hook.requests().is_empty());
}
