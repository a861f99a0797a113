//! The listener's limits, and its answers to requests that are no receipt.

use futures_util::future::join_all;
use reqwest::Method;
use testkit::{PATIENCE, eventually};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Device, Setting, counted};

const HEAD: &str = "POST /ack HTTP/1.1\r\nHost: relay\r\n";

async fn connect(device: &Device, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(device.address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

/// Waits until the relay closes or resets the connection.
async fn until_closed(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut answer)).await.expect("a closed connection");
    String::from_utf8(answer).unwrap()
}

#[tokio::test]
async fn only_a_post_to_ack_from_an_allowed_origin_is_taken() {
    const APP: &str = "https://app.example.com";
    let setting = Setting::new().await;
    let relay = setting.command.clone().set("acks.allowed_origins", r#"["https://App.example.com:443/"]"#);
    let relay = relay.start().await;
    let (device, (_, receipt)) = (Device::of(&relay).await, setting.push().await);

    for (method, path, origin, body, status) in [
        (Method::GET, "/metrics", APP, "", 404),
        (Method::POST, "/", APP, &*receipt, 404),
        (Method::GET, "/ack", APP, "", 405),
        (Method::PUT, "/ack", APP, &receipt, 405),
        (Method::OPTIONS, "/ack", APP, &receipt, 200),
        (Method::OPTIONS, "/ack", "https://example.com", "", 403),
        (Method::POST, "/ack", "https://app.example.com.example.org", &receipt, 403),
        (Method::POST, "/ack", "null", &receipt, 403),
        (Method::POST, "/ack", APP, "", 400),
        (Method::POST, "/ack", APP, &receipt[1..], 400),
        (Method::POST, "/ack", APP, &"A".repeat(2048), 400),
        (Method::POST, "/ack", APP, &"A".repeat(2049), 413),
        (Method::POST, "/ack", APP, &receipt, 204),
    ] {
        assert_eq!(setting.recorded().await, 0);
        let request = device.request(method.clone(), path).header("origin", origin).body(body.to_owned());
        let reply = request.send().await.unwrap();
        let header = |name| reply.headers().get(name).map(|value| value.to_str().unwrap());
        assert_eq!(reply.status(), status, "{method} {path} from {origin}");
        assert_eq!(header("access-control-allow-origin"), (origin == APP && path == "/ack").then_some(APP));
        assert_eq!(
            header("access-control-allow-methods"),
            (method == Method::OPTIONS && origin == APP).then_some("POST")
        );
    }
    assert_eq!((setting.recorded().await, counted(&relay, "invalid").await), (1, 7.0));
}

#[tokio::test]
async fn oversized_requests_are_refused_unread_and_slow_ones_are_closed() {
    let setting = Setting::new().await;
    let relay = setting.command.start().await;
    let device = Device::of(&relay).await;
    let exchanges = [
        (format!("{HEAD}Content-Length: 1000000000\r\n\r\n"), "HTTP/1.1 413"),
        (format!("{HEAD}Transfer-Encoding: chunked\r\n\r\nfffff\r\n{}", "A".repeat(3000)), "HTTP/1.1 413"),
        (format!("{HEAD}Cookie: {}\r\n\r\n", "A".repeat(17_000)), "HTTP/1.1 431"),
        (String::new(), ""),
        (HEAD.to_owned(), ""),
        (format!("{HEAD}Content-Length: 40\r\n\r\nhalf"), ""),
        (format!("{HEAD}Content-Length: 0\r\n\r\n"), "HTTP/1.1 400"),
    ];
    let exchanges = exchanges.iter().map(async |(request, status)| {
        assert_eq!(format!("{:.12}", until_closed(connect(&device, request).await).await), *status, "{request:.80}");
    });
    let trickle = async {
        let mut stream = connect(&device, &format!("{HEAD}Cookie: ")).await;
        eventually("a client that trickles is closed", async || stream.write_all(b"A").await.is_err()).await;
    };
    tokio::join!(join_all(exchanges), trickle);
}

#[tokio::test]
async fn silent_connections_give_way_to_a_device() {
    let setting = Setting::new().await;
    let relay = setting.command.clone().set("acks.max_connections", 4).start().await;
    let (device, (_, receipt)) = (Device::of(&relay).await, setting.push().await);
    let mut silent = Vec::new();
    for _ in 0..40 {
        silent.push(connect(&device, HEAD).await);
    }

    assert_eq!(device.post(&receipt).await, 204);

    // Had the device waited for the others to time out, the youngest would be gone too.
    let mut answered = Vec::new();
    for mut stream in silent {
        let _ = stream.write_all(b"Connection: close\r\n\r\n").await;
        answered.push(!until_closed(stream).await.is_empty());
    }
    assert_eq!(answered, [&[false; 37][..], &[true; 3]].concat());
}

#[tokio::test]
async fn true_receipts_are_limited_and_forgeries_and_repeats_use_none_of_the_limit() {
    let setting = Setting::new().await;
    let relay = setting.command.clone().set("acks.rate_limit", 2).start().await;
    let device = Device::of(&relay).await;
    setting
        .outbox
        .insert_many(100, "kind, recipient, payload", r#"'MONEY_RECEIVED', '1', '{"sender": "a", "amount": "1"}'"#)
        .await;
    setting.fcm.wait_for_requests(100).await;
    let receipts: Vec<_> = setting.fcm.requests().iter().map(|push| push.data["receipt"].clone()).collect();

    assert_eq!(device.post(&receipts[0]).await, 204);
    assert_eq!(join_all((0..100).map(|_| device.post("forged"))).await, [400; 100]);
    assert_eq!(join_all((0..100).map(|_| device.post(&receipts[0]))).await, [204; 100]);
    assert_eq!(device.post(&receipts[1]).await, 204);

    let statuses = join_all(receipts[2..].iter().map(|receipt| device.post(receipt))).await;
    let refused = statuses.iter().filter(|status| **status == 429).count();
    assert!(refused > 0);
    assert_eq!((setting.recorded().await, counted(&relay, "refused").await), (100 - refused, refused as f64));
}
