//! The commands that need no configuration.

use std::{fs, process::Command};

use testkit::{Database, MockKafka, scratch_dir};

use super::{assert_refused, run};
use crate::{
    outbox::{Outbox, transfers},
    support::{BINARY, relay, stack},
};

#[tokio::test]
async fn each_preset_passes_doctor_once_the_keys_that_init_names_are_set() {
    let (folder, rental, webhook, transfer) = (scratch_dir(), stack().await, Outbox::new().await, transfers().await);
    let (empty, kafka) = (Database::new().await, MockKafka::with_topics(&["outbox"]));
    for (preset, keys) in [
        ("rental", rental.relay()),
        ("transfer", transfer.2.clone()),
        ("webhook", webhook.relay()),
        ("kafka", webhook.relay_to_kafka(&kafka.brokers())),
        ("stdout", relay().without_fcm().database(&empty)),
    ] {
        let file = folder.path().join(preset).join("new folder").join("relay.toml");

        let advice = run(&relay().config(&file), &format!("init --preset {preset}")).await.expect_success().stdout;

        let steps = advice.lines().filter_map(|line| line.strip_prefix("  outbox-relay ")?.split(' ').next());
        let steps: Vec<_> = steps.collect();
        assert!(steps.ends_with(&["doctor", "run"]) && advice.contains("database.url"), "{advice}");
        assert!(advice.contains(&format!("--config '{}'", file.display())), "{advice}");
        for step in &steps[..steps.len() - 1] {
            run(&keys.clone().config(&file), step).await.expect_success();
        }
    }
}

#[tokio::test]
async fn init_overwrites_nothing_and_leaves_nothing_behind_when_it_refuses() {
    let folder = scratch_dir();
    let (relay, templates) = (relay().current_dir(folder.path()), folder.path().join("rental-templates.toml"));
    fs::write(&templates, "mine").unwrap();

    assert_refused(&run(&relay, "init --preset rental").await, 1, "rental-templates.toml exists");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(&templates).unwrap(), "mine");

    run(&relay, "init --preset webhook").await.expect_success();
    assert_refused(&run(&relay, "init --preset stdout").await, 1, "relay.toml exists");
    assert_refused(&run(&relay, "init --preset other").await, 2, "rental, transfer, webhook");
}

#[tokio::test]
async fn completions_and_the_version_need_no_configuration() {
    for shell in ["bash", "zsh", "fish"] {
        let script = relay().output(&["completions", shell]).await.expect_success().stdout;
        assert!(script.contains("replay") && script.contains("older-than"), "{shell}");
    }
    let press_tab = r#"eval "$("$0" completions bash)"; COMP_WORDS=(outbox-relay replay --dr) COMP_CWORD=2
        _outbox__relay outbox-relay --dr replay; echo "${COMPREPLY[@]}""#;
    let offered = Command::new("bash").args(["-c", press_tab, BINARY]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "--dry-run\n", "{offered:?}");
    assert!(run(&relay(), "--version").await.expect_success().stdout.contains(env!("CARGO_PKG_VERSION")));
    assert!(run(&relay(), "--help").await.expect_success().stdout.contains("Examples:\n  outbox-relay init"));
    assert_refused(&run(&relay(), "status").await, 1, "--config FILE");
}
