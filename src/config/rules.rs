//! What the keys must satisfy together.

use std::time::Duration;

use anyhow::ensure;

use super::{Columns, Config};
use crate::row::Status;

const LONGEST_HOLD: Duration = Duration::from_secs(1);

pub fn check(config: &Config) -> anyhow::Result<()> {
    spans(config)?;
    destinations(config)?;
    acks(config)?;
    history(config)?;

    let Columns { id, status, retry_count, next_retry_at, last_error, created_at, updated_at, .. } =
        config.outbox.columns();
    let columns = [id, status, retry_count, next_retry_at, last_error, created_at, updated_at];
    for (index, name) in columns.iter().enumerate() {
        ensure!(
            !columns[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(name)),
            "outbox.columns names `{name}` twice; give each key a column of its own"
        );
    }
    let word = |status| config.outbox.statuses.word(status).to_lowercase();
    ensure!(
        Status::ENDED.iter().all(|ended| word(*ended) != word(Status::Pending))
            && word(Status::Sent) != word(Status::Failed)
            && word(Status::Sent) != word(Status::Expired),
        "outbox.statuses: only `failed` and `expired` may share a word; give the others their own"
    );
    ensure!(
        config.message.id_prefix.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)),
        "message.id_prefix may hold only letters, digits, `_` and `-`"
    );
    Ok(())
}

fn spans(config: &Config) -> anyhow::Result<()> {
    let dispatch = &config.dispatch;
    let mut positive = vec![
        ("database.timeout", config.database.timeout),
        ("poller.interval", config.poller.interval),
        ("dispatch.timeout", dispatch.timeout),
    ];
    positive.extend(config.fcm.iter().map(|fcm| ("fcm.check_interval", fcm.check_interval)));
    positive.extend(config.acks.iter().map(|acks| ("acks.max_age", acks.max_age)));
    for (key, span) in positive {
        ensure!(!span.is_zero(), "{key} must be longer than 0");
    }
    ensure!(
        dispatch.hold.is_none_or(|hold| *hold <= LONGEST_HOLD && hold < dispatch.lease),
        "dispatch.hold must be 1s or less, and less than dispatch.lease: the application's updates of a row wait for that long"
    );
    ensure!(
        dispatch.lease > dispatch.timeout,
        "dispatch.lease ({}) must exceed dispatch.timeout ({}), or a row could be claimed again while it is being sent",
        dispatch.lease,
        dispatch.timeout
    );
    Ok(())
}

fn destinations(config: &Config) -> anyhow::Result<()> {
    let names = config.destination_names();
    ensure!(
        !names.is_empty(),
        "no destination is configured; add a [webhooks.default], [kafka.default], [amqp.default], [fcm] or [stdout] section"
    );
    for (index, name) in names.iter().enumerate() {
        ensure!(
            !name.is_empty() && !names[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(name)),
            "the destination {name:?}: that name is empty or taken by another destination; choose another"
        );
    }
    ensure!(
        config.default_destination().is_some_and(|name| names.contains(&name)),
        "set dispatch.destination to where rows go that name no destination: one of {}",
        names.join(", ")
    );
    for paused in &config.dispatch.paused {
        ensure!(
            names.iter().any(|name| name.eq_ignore_ascii_case(paused)),
            "dispatch.paused: there is no destination {paused:?}; name one of {}",
            names.join(", ")
        );
    }
    ensure!(
        names.len() == 1 || config.outbox.columns().destination.is_some(),
        "several destinations are configured ({}), but no column chooses among them; set outbox.columns.destination",
        names.join(", ")
    );
    Ok(())
}

fn acks(config: &Config) -> anyhow::Result<()> {
    let Some(acks) = &config.acks else { return Ok(()) };
    ensure!(config.fcm.is_some(), "only FCM messages carry a receipt; add an [fcm] section, or remove [acks]");
    ensure!(
        !acks.table.eq_ignore_ascii_case(&config.outbox.table),
        "acks.table is the outbox itself; give the receipts a table of their own"
    );
    Ok(())
}

fn history(config: &Config) -> anyhow::Result<()> {
    let Some(history) = &config.history else { return Ok(()) };
    let mut others = config.acks.iter().map(|acks| &acks.table).chain([&config.outbox.table]);
    ensure!(
        !others.any(|other| other.eq_ignore_ascii_case(&history.table)),
        "history.table is the outbox or the receipts table; give the history a table of its own"
    );
    Ok(())
}
