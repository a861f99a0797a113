//! A receiver's certificate, and the relay's own.

use std::fs;

use testkit::{FakeWebhook, RelayCommand, TestCertificate};

use crate::outbox::{Outbox, refusal};

const LOOPBACK: &[&str] = &["127.0.0.1"];

fn relay_to(outbox: &Outbox, hook: &FakeWebhook) -> RelayCommand {
    let command = outbox.relay().set("webhooks.default.url", hook.url());
    command.set("webhooks.default.ca_file", hook.ca_file().unwrap().display())
}

fn showing(command: RelayCommand, certificate: &TestCertificate) -> RelayCommand {
    let command = command.set("webhooks.default.client_cert_file", certificate.certificate_file().display());
    command.set("webhooks.default.client_key_file", certificate.key_file().display())
}

/// Expects a new row to wait with `fix` in its error, and no retry spent.
async fn assert_told(outbox: &Outbox, command: RelayCommand, fix: &str) {
    let relay = command.start().await;
    let state = outbox.wait_for_error(outbox.insert("payload = '{}'").await, fix).await;
    assert_eq!((&*state.status, state.retry_count), ("PENDING", 0), "{state:?}");
    relay.terminate().await;
    outbox.db.execute("DELETE FROM outbox").await;
}

async fn assert_delivers(outbox: &Outbox, command: RelayCommand) {
    let _relay = command.start().await;
    outbox.wait_for_status(outbox.insert("payload = '{}'").await, "SENT").await;
}

#[tokio::test]
async fn a_receiver_that_wants_a_client_certificate_gets_it() {
    let (server, client) = (TestCertificate::for_names(LOOPBACK), TestCertificate::for_names(&["relay"]));
    let (outbox, hook) = (Outbox::new().await, FakeWebhook::start_with_certificate(&server, Some(&client)));
    let command = || relay_to(&outbox, &hook);

    assert_told(&outbox, command(), "set client_cert_file").await;
    assert_told(&outbox, showing(command(), &server), "set client_cert_file").await;
    assert_delivers(&outbox, showing(command(), &client)).await;

    let both = [client.key_file(), client.certificate_file()].map(|file| fs::read_to_string(file).unwrap()).concat();
    let saved_on_windows = outbox.write_file("both.pem", &format!("\u{feff}{}", both.replace('\n', "\r\n")));
    assert_delivers(&outbox, command().set("webhooks.default.client_cert_file", saved_on_windows.display())).await;
}

#[tokio::test]
async fn files_that_make_no_client_certificate_stop_the_start() {
    let (outbox, one, other) =
        (Outbox::new().await, TestCertificate::for_names(&["one"]), TestCertificate::for_names(&["other"]));
    let (cert, key) = ("webhooks.default.client_cert_file", "webhooks.default.client_key_file");
    let cases = [
        (showing(outbox.relay(), &one).set(key, other.key_file().display()), "is not the key of"),
        (showing(outbox.relay(), &one).set(cert, one.key_file().display()), "holds no certificate"),
        (showing(outbox.relay(), &one).unset(key), "holds no private key"),
        (showing(outbox.relay(), &one).unset(cert), "set client_cert_file too"),
    ];
    for (command, reason) in cases {
        let error = refusal(&command).await;
        assert!(error.contains(reason), "{error}");
    }
}

#[tokio::test]
async fn a_receivers_own_certificate_can_be_trusted_and_a_bad_one_gets_its_fix() {
    let outbox = Outbox::new().await;
    let cases = [
        (TestCertificate::self_signed(LOOPBACK, true), Some("CA:FALSE")),
        (TestCertificate::for_names(&["elsewhere.invalid"]), Some("subjectAltName lists")),
        (TestCertificate::self_signed(LOOPBACK, false), None),
    ];
    for (certificate, fix) in cases {
        let hook = FakeWebhook::start_with_certificate(&certificate, None);
        match fix {
            Some(fix) => assert_told(&outbox, relay_to(&outbox, &hook), fix).await,
            None => assert_delivers(&outbox, relay_to(&outbox, &hook)).await,
        }
    }
}
