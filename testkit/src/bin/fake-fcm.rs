//! The fake FCM as a program, for trying the relay without a Firebase project.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use testkit::{FakeFcm, Reply};
use tokio::signal::unix::{SignalKind, signal};

/// A stand-in for FCM and its OAuth endpoint that prints what it receives.
///
/// It accepts every valid message, unless the device token names an error: unregistered,
/// sender-id-mismatch, invalid-argument, invalid-token, third-party-auth-error, unauthenticated, permission-denied,
/// not-found, project-quota-exceeded, quota-exceeded, internal, unavailable or html-502.
#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "127.0.0.1:9465")]
    listen: SocketAddr,
    /// The base URL under which clients reach this program, for the key's token_uri [default: from --listen]
    #[arg(long)]
    public_url: Option<String>,
    /// Where to write the service-account key, which is new at every start
    #[arg(long)]
    key_file: PathBuf,
}

fn errors_by_token() -> HashMap<&'static str, Reply> {
    HashMap::from([
        ("unregistered", Reply::unregistered()),
        ("sender-id-mismatch", Reply::sender_id_mismatch()),
        ("invalid-argument", Reply::invalid_argument()),
        ("invalid-token", Reply::invalid_field("message.token")),
        ("third-party-auth-error", Reply::third_party_auth_error()),
        ("unauthenticated", Reply::unauthenticated()),
        ("permission-denied", Reply::permission_denied()),
        ("not-found", Reply::not_found()),
        ("project-quota-exceeded", Reply::project_quota_exceeded()),
        ("quota-exceeded", Reply::quota_exceeded()),
        ("internal", Reply::internal()),
        ("unavailable", Reply::unavailable()),
        ("html-502", Reply::html(502)),
    ])
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let mut builder = FakeFcm::builder().listen(arguments.listen);
    if let Some(url) = &arguments.public_url {
        builder = builder.public_url(url);
    }
    let fcm = builder.start();
    for (token, reply) in errors_by_token() {
        fcm.always_reply_to(token, reply);
    }

    // Renamed into place, so that whoever waits for the file never reads half of it.
    let unfinished = arguments.key_file.with_added_extension("new");
    std::fs::write(&unfinished, format!("{:#}\n", fcm.key()))
        .and_then(|()| std::fs::rename(&unfinished, &arguments.key_file))
        .with_context(|| format!("cannot write {}", arguments.key_file.display()))?;
    println!("listening on {}, key in {}", fcm.url(), arguments.key_file.display());

    // As a container's first process it has no default reaction to signals.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        () = print_requests(&fcm) => {}
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

async fn print_requests(fcm: &FakeFcm) {
    let mut refusals_shown = 0;
    loop {
        for request in fcm.take_requests() {
            println!("{} {}", request.reply.status_code().unwrap_or_default(), request.message());
        }
        for refusal in fcm.refusals().into_iter().skip(refusals_shown) {
            println!("{} refused: {:?}", refusal.status, refusal.reason);
            refusals_shown += 1;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
