use futures_util::future::join_all;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::{Certificate, Response, Version};
use serde_json::{Value, json};
use testkit::{FakeFcm, Gate, Reply, eventually};

struct Client {
    http: reqwest::Client,
    key: Value,
    send_url: String,
    access_token: String,
}

impl Client {
    async fn log_in(fcm: &FakeFcm) -> Self {
        let authority = fcm.ca_file().map(|file| Certificate::from_pem(&std::fs::read(file).unwrap()).unwrap());
        let mut client = Self {
            http: reqwest::Client::builder().no_proxy().tls_certs_only(authority).build().unwrap(),
            key: fcm.key(),
            send_url: format!("{}/v1/projects/{}/messages:send", fcm.url(), FakeFcm::PROJECT),
            access_token: String::new(),
        };
        let reply = client.exchange(&client.sign(&client.claims())).await;
        let reply: Value = serde_json::from_str(&reply.text().await.unwrap()).unwrap();
        client.access_token = reply["access_token"].as_str().unwrap().to_owned();
        client
    }

    fn claims(&self) -> Value {
        let now = jsonwebtoken::get_current_timestamp();
        json!({
            "iss": self.key["client_email"],
            "aud": self.key["token_uri"],
            "scope": "https://www.googleapis.com/auth/firebase.messaging",
            "iat": now,
            "exp": now + 3600,
        })
    }

    fn sign(&self, claims: &Value) -> String {
        let key = EncodingKey::from_rsa_pem(self.key["private_key"].as_str().unwrap().as_bytes());
        jsonwebtoken::encode(&Header::new(Algorithm::RS256), claims, &key.unwrap()).unwrap()
    }

    async fn exchange(&self, assertion: &str) -> Response {
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", assertion)];
        self.http.post(self.key["token_uri"].as_str().unwrap()).form(&form).send().await.unwrap()
    }

    async fn post(&self, body: Value) -> reqwest::Result<Response> {
        let request = self.http.post(&self.send_url).bearer_auth(&self.access_token);
        request.header("content-type", "application/json").body(body.to_string()).send().await
    }

    async fn status_of(&self, message: Value) -> u16 {
        self.post(json!({"message": message})).await.unwrap().status().as_u16()
    }
}

#[tokio::test]
async fn a_wrong_claim_or_signature_gets_no_access_token() {
    let fcm = FakeFcm::start();
    let client = Client::log_in(&fcm).await;
    let now = jsonwebtoken::get_current_timestamp();
    for (claim, value) in [
        ("iss", json!("other")),
        ("aud", json!("other")),
        ("scope", json!("other")),
        ("iat", json!(now + 600)),
        ("exp", json!(now + 7200)),
        ("exp", json!(now - 600)),
    ] {
        let mut claims = client.claims();
        claims[claim] = value;
        assert_eq!(client.exchange(&client.sign(&claims)).await.status(), 400, "{claims}");
    }

    let (valid, other) = (client.sign(&client.claims()), client.sign(&json!({})));
    let forged = format!("{}.{}", valid.rsplit_once('.').unwrap().0, other.rsplit_once('.').unwrap().1);
    assert_eq!(client.exchange(&forged).await.status(), 400);
    assert_eq!(fcm.access_tokens_issued(), 1);
}

#[tokio::test]
async fn a_send_needs_the_right_project_and_a_live_access_token() {
    let fcm = FakeFcm::start();
    let mut client = Client::log_in(&fcm).await;
    let message = json!({"token": "t"});
    assert_eq!(client.status_of(message.clone()).await, 200);

    client.send_url = client.send_url.replace(FakeFcm::PROJECT, "other");
    assert_eq!(client.status_of(message.clone()).await, 403);
    fcm.expire_access_tokens();
    assert_eq!(client.status_of(message).await, 401);
    assert_eq!((fcm.request_count(), fcm.refusals().len()), (1, 2));
}

#[tokio::test]
async fn a_malformed_message_is_refused() {
    let fcm = FakeFcm::start();
    let client = Client::log_in(&fcm).await;
    for message in [
        json!({}),
        json!({"token": ""}),
        json!({"token": "t", "topic": "news"}),
        json!({"topic": "/topics/news"}),
        json!({"token": "t", "priority": "high"}),
        json!({"token": "t", "data": {"count": 1}}),
        json!({"token": "t", "data": {"from": "x"}}),
        json!({"token": "t", "data": {"google.x": "x"}}),
        json!({"token": "t", "data": {"k": "x".repeat(4096)}}),
        json!({"token": "t", "android": {"ttl": "60"}}),
        json!({"token": "t", "android": {"ttl": "-1s"}}),
        json!({"token": "t", "android": {"priority": "urgent"}}),
        json!({"token": "t", "webpush": {"headers": {"TTL": "60s"}}}),
        json!({"token": "t", "apns": {"headers": {"apns-expiration": "1800000000000"}}}),
        json!({"token": "t", "apns": {"headers": {"apns-priority": "10"}}}),
        json!({"token": "t", "apns": {"headers": {"apns-push-type": "silent"}}}),
        json!({"token": "t", "apns": {"payload": {"aps": {"badge": "1"}}}}),
        json!({"token": "t", "android": {"notification": {"chanel_id": "c"}}}),
        json!({"token": "t", "android": {"notification": {"notificationCount": "many"}}}),
        json!({"token": "t", "android": {}, "androidV2": {"backgroundSync": {}}}),
        json!({"token": "t", "android_v2": {"priority": "HIGH", "background_sync": {}}}),
        json!({"token": "t", "webpush": {"fcm_options": {"link": "/history"}}}),
        json!({"topic": "news", "data": {"k": "x".repeat(2048)}}),
    ] {
        assert_eq!(client.status_of(message.clone()).await, 400, "{message}");
    }
    assert_eq!(fcm.request_count(), 0);
}

#[tokio::test]
async fn legal_messages_are_recorded_and_validations_are_kept_apart() {
    let fcm = FakeFcm::start();
    let client = Client::log_in(&fcm).await;
    for message in [
        json!({"token": "t", "data": {"outbox_id": "7"}, "android": {"ttl": "1.5s", "collapseKey": "c"}}),
        json!({"token": "t", "data": {"k": "x".repeat(4095)}}),
        json!({"topic": "news", "notification": {"title": "x"}, "apns": {"headers": {"apns-priority": "10"}}}),
    ] {
        assert_eq!(client.status_of(message.clone()).await, 200, "{message}");
    }
    client.post(json!({"message": {"token": "t"}, "validateOnly": true})).await.unwrap();

    assert_eq!((fcm.accepted().len(), fcm.validations().len()), (3, 1));
    assert_eq!(fcm.requests_for(7)[0].message()["android"]["ttl"], "1.5s");
}

#[tokio::test]
async fn a_tokens_replies_come_in_order_and_a_lost_one_still_counts_as_accepted() {
    let fcm = FakeFcm::start();
    let client = Client::log_in(&fcm).await;
    fcm.reply_to("t", [Reply::unavailable().retry_after(3), Reply::drop_connection(), Reply::ok().lost()]);
    let send = || client.post(json!({"message": {"token": "t"}}));

    assert_eq!(send().await.unwrap().headers()["retry-after"], "3");
    send().await.unwrap_err();
    send().await.unwrap_err();
    assert_eq!(send().await.unwrap().status(), 200);

    let accepted: Vec<bool> = fcm.arrivals().iter().map(|arrival| arrival.accepted).collect();
    assert_eq!(accepted, [false, false, true, true]);
}

#[tokio::test]
async fn over_tls_a_connection_carries_100_streams_and_goaway_ends_it() {
    let fcm = FakeFcm::builder().tls().start();
    let client = Client::log_in(&fcm).await;
    let gate = Gate::closed();
    fcm.always(Reply::ok().held_by(&gate));

    let burst = join_all((0..150).map(|_| client.status_of(json!({"token": "t"}))));
    let (statuses, ()) = tokio::join!(burst, async {
        fcm.wait_for_requests(100).await;
        gate.open();
    });
    assert_eq!(statuses, [200; 150]);
    assert_eq!((fcm.peak_in_flight(), fcm.connections()), (100, 1));
    assert_eq!(fcm.requests()[0].version, Version::HTTP_2);

    fcm.goaway();
    eventually("the client has to connect again", async || {
        client.post(json!({"message": {"token": "t"}})).await.ok();
        fcm.connections() > 1
    })
    .await;
}
