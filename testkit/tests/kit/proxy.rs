use std::time::Duration;

use testkit::{FakeWebhook, Proxy, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Everything that comes back for one request, until the connection ends.
async fn exchange(proxy: &Proxy) -> String {
    let mut stream = TcpStream::connect(proxy.address()).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n").await.ok();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.ok();
    reply
}

#[tokio::test]
async fn a_cut_falls_on_the_chosen_byte_and_happens_once() {
    let server = FakeWebhook::start();
    let proxy = Proxy::to(server.address());
    proxy.cut_after(10);

    assert_eq!(exchange(&proxy).await, "HTTP/1.1 2");
    assert!(exchange(&proxy).await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_stall_holds_everything_back_until_it_ends() {
    let server = FakeWebhook::start();
    let proxy = Proxy::to(server.address());
    proxy.stall_all();
    let mut reply = std::pin::pin!(exchange(&proxy));

    tokio::time::timeout(Duration::from_millis(200), &mut reply).await.unwrap_err();
    assert!(server.requests().is_empty());
    proxy.resume();

    assert!(reply.await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn after_a_refusal_connections_reach_the_new_target() {
    let (old, new) = (FakeWebhook::start(), FakeWebhook::start());
    new.always(Reply::status(204));
    let proxy = Proxy::to(old.address());

    proxy.refuse();
    assert_eq!(exchange(&proxy).await, "");
    proxy.retarget(new.address());
    proxy.resume();

    assert!(exchange(&proxy).await.starts_with("HTTP/1.1 204"));
}
