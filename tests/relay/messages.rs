//! What the apps receive for the rental service's notifications.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use serde_json::json;
use testkit::{Push, Reply, Status};

use crate::support::{quick_retries, stack};

#[tokio::test]
async fn each_of_the_ten_types_has_its_texts_and_its_link() {
    let (user, admin) = ("/mobile/history", "/mobile/admin/dashboard");
    #[rustfmt::skip]
    let cases = [
        ("USER_RENTAL_APPLY", "우산", "대여 신청 접수", "우산 대여 신청을 받았어요. 승인되면 알려 드릴게요.", user),
        ("USER_RENTAL_APPROVED", "우산", "대여 승인", "우산 대여가 승인되었어요. 물품을 받으러 와 주세요.", user),
        ("USER_RENTAL_REJECTED", "우산", "대여 반려", "우산 대여 신청이 반려되었어요.", user),
        ("USER_RETURN_APPLY", "우산", "반납 신청 접수", "우산 반납 신청을 받았어요. 승인되면 알려 드릴게요.", user),
        ("USER_RETURN_APPROVED", "우산", "반납 승인", "우산 반납이 승인되었어요. 물품을 가져다주세요.", user),
        ("USER_RETURN_COMPLETED", "우산", "반납 완료", "우산 반납을 마쳤어요. 이용해 주셔서 고맙습니다.", user),
        ("ADMIN_RENTAL_APPLY", "회원1,2701,09:30,우산, 대형", "새 대여 신청", "회원1(2701) 님이 09:30에 우산, 대형 대여를 신청했어요.", admin),
        ("ADMIN_RENTAL_CANCEL", "회원1,2701,우산, 대형", "대여 신청 취소", "회원1(2701) 님이 우산, 대형 대여 신청을 취소했어요.", admin),
        ("ADMIN_RETURN_APPLY", "회원1,2701,우산", "새 반납 신청", "회원1(2701) 님이 우산 반납을 신청했어요.", admin),
        ("ADMIN_RETURN_CANCEL", "회원1,2701,우산", "반납 신청 취소", "회원1(2701) 님이 우산 반납 신청을 취소했어요.", admin),
    ];
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let _relay = stack.relay().start().await;

    for (kind, values, title, body, link) in cases {
        let push = Push::to(member).kind(kind).values(values);
        let id = stack.db.commit(push).await;

        let message = stack.fcm.wait_for_request(id).await.message();
        let data = json!({"title": title, "body": body, "link": link, "outbox_id": id.to_string()});
        assert_eq!(message["data"], data, "{kind}");
        assert_eq!(message["token"], "token");
        assert_eq!(message.get("notification"), None);
    }
}

#[tokio::test]
async fn a_value_stays_text_whatever_it_contains() {
    let longest = "😀".repeat(255);
    let unchanged = [
        "{{ 7 * 7 }} {% for x in range(9) %}{# {{ token }}",
        r#"","link":"https://elsewhere.invalid"} \ \u0041"#,
        "'); DROP TABLE member; -- :ids :token ? %s",
        "<b>&amp;</b>",
        ",a,,b,",
        " 👩‍👩‍👧 \t\0\u{1b}[31m ",
        &longest,
    ];
    let cases = unchanged.map(|value| (value, value));
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let _relay = stack.relay().start().await;

    for (value, shown) in cases.into_iter().chain([("a\nb\r\nc\rd", "a b c d")]) {
        let push = Push::to(member).kind("USER_RENTAL_REJECTED").values(value);
        let id = stack.db.commit(push).await;

        let data = stack.fcm.wait_for_request(id).await.data;
        assert_eq!(data["body"], format!("{shown} 대여 신청이 반려되었어요."));
        assert_eq!(data["link"], "/mobile/history");
    }
}

#[tokio::test]
async fn a_row_that_makes_no_message_fails_alone_and_is_not_sent() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let to_admin = Push::to(member).kind("ADMIN_RENTAL_APPLY");
    let cases = [
        (Push::to(stack.db.add_member(None).await), "NO_TOKEN"),
        (Push::to(stack.db.add_member("").await), "NO_TOKEN"),
        (Push::to(member).values(None), "BAD_MESSAGE"),
        (to_admin.values("회원1,2701,09:30"), "BAD_MESSAGE"),
    ];
    let mut pushes: Vec<_> = cases.iter().map(|(push, _)| push.clone()).collect();
    pushes.push(Push::to(member));
    let _relay = stack.relay().start().await;

    let ids = stack.db.commit_all(&pushes).await;

    for (&id, (_, code)) in ids.iter().zip(&cases) {
        let row = stack.db.wait_for_status(id, Status::Failed).await;
        assert!(row.error().starts_with(code), "{row:?}");
        assert_eq!(row.retry_count, 0);
    }
    stack.db.wait_for_status(ids[4], Status::Sent).await;
    assert_eq!(stack.fcm.request_count() + stack.fcm.refusals().len(), 1);
}

#[tokio::test]
async fn a_message_has_high_priority_and_lives_as_long_as_its_row_has_left() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await);
    let id = stack.db.commit(push.aged(Duration::from_secs(200))).await;
    let created_at = stack.db.row(id).await.created_at - TimeDelta::hours(9);
    let expiry = created_at.and_utc().timestamp() + 600;
    let _relay = stack.relay().start().await;

    let message = stack.fcm.wait_for_request(id).await.message();

    let ttl = message["webpush"]["headers"]["TTL"].as_str().unwrap();
    let least = expiry - Utc::now().timestamp() - 1;
    assert!((least..400).contains(&ttl.parse().unwrap()), "{ttl}");
    assert_eq!(message["webpush"]["headers"]["Urgency"], "high");
    let android = json!({"priority": "HIGH", "ttl": format!("{ttl}s")});
    assert_eq!(message["android"], android);
    let apns = json!({"apns-priority": "5", "apns-push-type": "background", "apns-expiration": expiry.to_string()});
    assert_eq!(message["apns"], json!({"headers": apns, "payload": {"aps": {"content-available": 1}}}));
}

#[tokio::test]
async fn a_message_whose_reply_was_lost_comes_again_with_the_same_id() {
    let stack = stack().await;
    stack.fcm.reply_next([Reply::ok().lost()]);
    let _relay = quick_retries(&stack).start().await;

    let id = stack.db.push(stack.db.add_member("token").await).await;

    stack.db.wait_for_status(id, Status::Sent).await;
    let ids: Vec<_> = stack.fcm.accepted().iter().map(|sent| sent.id).collect();
    assert_eq!(ids, [id, id]);
}
