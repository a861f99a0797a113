//! How many rows a start would expire or delete.

use std::time::Duration;

use super::{Findings, SAMPLE};
use crate::{
    config::{Config, Retention},
    retention,
    row::Time,
    store::{Result, Store, checkup::Count},
    words::rows,
};

/// A relay that runs expires a row within this long after its lease, so only older ones are cause for a warning.
const SLACK: Duration = Duration::from_secs(60);

/// Needs a store with the load query, which gives a row's kind.
pub async fn check(store: &Store, config: &Config, findings: &mut Findings) {
    let counts = async {
        let long_ago = store.now() - store.rules.lease - SLACK;
        tokio::try_join!(count_expired(store, store.now()), count_expired(store, long_ago))
    };
    match findings.explained("ttl", counts.await) {
        Some((now, long_ago)) if long_ago.rows > 0 => findings.warn(
            "ttl",
            format!("a relay will expire {} without sending, because the TTL has ended", in_words(now)),
            "to send them, first lengthen or remove the ttl in [retry], or the rows' own expires_at; \
             `outbox-relay replay` can also send them afterwards",
        ),
        Some((now, _)) if now.rows > 0 || store.rules.policies.longest_ttl.is_some() => {
            findings.ok("ttl", format!("a relay will expire {} now", in_words(now)));
        }
        _ => {}
    }

    let Some(retention) = &config.retention else { return };
    if let Some(count) = findings.explained("retention", count_past_retention(store, retention).await) {
        let who = if retention.schedule.is_some() { "a start" } else { "`outbox-relay purge`" };
        let most = retention.max_batches.saturating_mul(retention.batch_size.get()) as u64;
        let cap = if (1..count.rows).contains(&most) { format!(", {most} in each run") } else { String::new() };
        findings.ok("retention", format!("{who} will delete {}{cap}", in_words(count)));
    }
}

async fn count_expired(store: &Store, time: Time) -> Result<Count> {
    let (mut count, policies) = (store.count_expired(time).await?, &store.rules.policies);
    if let Some(shortest) = policies.shortest_ttl.filter(|shortest| Some(*shortest) != policies.unloaded.ttl) {
        let doubtful = store.expired_under(shortest, time, SAMPLE).await?;
        count.is_partial |= doubtful.len() == SAMPLE;
        for row in doubtful {
            // One at a time, so that a row which the query fails on hides no other.
            let source = store.load(std::slice::from_ref(&row.id)).await.ok().and_then(|mut all| all.remove(&row.id));
            let Some(Ok(sources)) = source else { continue };
            count.rows += u64::from(row.has_expired(policies.of(sources[0].kind()).ttl, time));
        }
    }
    Ok(count)
}

async fn count_past_retention(store: &Store, config: &Retention) -> Result<Count> {
    let mut total = Count::default();
    for scan in retention::overdue(store, config) {
        let count = store.count_past_retention(&scan, retention::kept_for(config, scan.status)).await?;
        total = Count { rows: total.rows + count.rows, is_partial: total.is_partial || count.is_partial };
    }
    Ok(total)
}

fn in_words(count: Count) -> String {
    format!("{}{}", if count.is_partial { "at least " } else { "" }, rows(count.rows))
}
