//! The environment's HTTP proxy.

use testkit::{FakeWebhook, RelayCommand};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use crate::outbox::{Outbox, refusal};

const LOGIN: &str = "Basic dXNlcjpoaWRkZW4=";

fn through(command: RelayCommand, variable: &str, proxy: &str) -> RelayCommand {
    command.env(variable, proxy).env("NO_PROXY", "")
}

#[tokio::test]
async fn an_https_url_goes_through_a_tunnel_and_the_receiver_never_sees_the_proxys_login() {
    let (outbox, hook) = (Outbox::new().await, FakeWebhook::start_with_tls());
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let command = outbox.relay().set("webhooks.default.url", hook.url());
    let command = command.set("webhooks.default.ca_file", hook.ca_file().unwrap().display());
    let url = format!("http://user:hidden@{}", proxy.local_addr().unwrap());
    let _relay = through(command, "HTTPS_PROXY", &url).start().await;
    let id = outbox.insert("payload = '{}'").await;

    let (mut client, mut head) = (BufReader::new(proxy.accept().await.unwrap().0), String::new());
    while client.read_line(&mut head).await.unwrap() > 2 {}
    assert!(head.starts_with(&format!("CONNECT {} ", hook.address())) && head.contains(LOGIN), "{head}");
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    let mut receiver = TcpStream::connect(hook.address()).await.unwrap();
    tokio::spawn(async move { copy_bidirectional(&mut client, &mut receiver).await });

    outbox.wait_for_status(id, "SENT").await;
    assert_eq!(hook.requests()[0].header("proxy-authorization"), None);
}

#[tokio::test]
async fn an_http_url_goes_to_the_proxy_as_an_ordinary_post() {
    for variable in ["HTTP_PROXY", "http_proxy", "ALL_PROXY"] {
        let (outbox, proxy) = (Outbox::new().await, FakeWebhook::start());
        let command = through(outbox.relay(), variable, &format!("user:hidden@{}", proxy.address()));
        let _relay = command.start().await;

        outbox.wait_for_status(outbox.insert("payload = '{}'").await, "SENT").await;

        let request = &proxy.requests()[0];
        assert_eq!((request.method.as_str(), request.uri.to_string()), ("POST", outbox.hook.url() + "/"));
        assert_eq!(request.header("proxy-authorization"), Some(LOGIN));
        assert_eq!(outbox.hook.connections(), 0);
        assert!(!command.output(&["preview", "1"]).await.expect_success().stdout.contains(LOGIN));
    }
}

#[tokio::test]
async fn a_proxy_that_cannot_be_used_stops_the_start_and_one_that_does_not_apply_is_ignored() {
    let outbox = Outbox::new().await;
    for url in ["htp://u:hidden@127.0.0.1:1", "http://127.0.0.1:port", "http://", "127.0.0.1 1", "socks5://127.0.0.1:1"]
    {
        let error = refusal(&through(outbox.relay(), "HTTP_PROXY", url)).await;
        assert!(error.contains("HTTP_PROXY is not the URL of an HTTP proxy") && !error.contains("hidden"), "{error}");
    }

    let excepted = outbox.relay().env("ALL_PROXY", "socks5://127.0.0.1:1").env("NO_PROXY", "127.0.0.1");
    for command in [excepted, through(outbox.relay(), "HTTPS_PROXY", "http://")] {
        let _relay = command.start().await;
        outbox.wait_for_status(outbox.insert("payload = '{}'").await, "SENT").await;
    }
}
