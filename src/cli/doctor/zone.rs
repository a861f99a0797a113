//! Judges `database.time_zone` by the times in recent rows.
//!
//! A row from a zone further west merely looks old. What gives it away is the server's own record of when the table
//! was last written.

use std::time::Duration;

use chrono::TimeDelta;

use super::{Findings, findings::Level};
use crate::{
    row::{Row, RowState, Status, Time, between, format_offset, offset_of, zone_offset},
    store::Store,
    words::span,
};

const CHECK: &str = "time zone";
const SET_THE_ZONE: &str = "set database.time_zone to the zone that the application writes in";
/// How far a writer's clock may be from the database's.
const SKEW: TimeDelta = TimeDelta::minutes(1);
/// Much less than that, or a purge would often follow the last row by a whole offset.
const COINCIDENCE: TimeDelta = TimeDelta::seconds(10);

/// `rows` starts with the newest.
pub async fn check(store: &Store, rows: &[Row], findings: &mut Findings) {
    let (zone, now) = (store.rules.zone, store.now());
    let is_pending = |row: &&Row| row.status == Some(Status::Pending);
    if let Some(held) = rows.iter().find(|row| row.state == RowState::Held).and_then(|row| row.last_error.as_ref()) {
        let detail = format!("the relay holds rows with {}", held.split(';').next().unwrap_or_default());
        return findings.fail(
            CHECK,
            detail,
            format!("{SET_THE_ZONE}; if it is right, the next row on time frees them"),
        );
    }
    if !store.rules.guards_zone {
        return findings.ok(CHECK, "the rows' age is in a TIMESTAMP column, which does not depend on it");
    }
    let last_stamp = |row: &Row| last_stamp(row, store.rules.policies.unloaded.ttl);
    // A row from the future that has ended says nothing once newer ones have come.
    let telling = |(place, row): &(usize, &Row)| *place == 0 || is_pending(row) || last_stamp(row) <= now + SKEW;
    let Some((_, last)) = rows.iter().enumerate().filter(telling).max_by_key(|(_, row)| last_stamp(row)) else {
        return findings.skip(CHECK, format!("there is no row to judge {zone} by"));
    };
    let Some(written) = findings.explained(CHECK, store.last_write().await) else { return };
    let (id, stamp, is_ahead) = (last.id.printable(), last_stamp(last), last.created_at > now + SKEW);

    let own = offset_of(zone, now);
    let offset = written.and_then(|written| whole_offset(stamp, written));
    if let Some(offset) = offset.filter(|offset| is_a_zones_offset(own + *offset, now)) {
        let detail = format!("{zone} puts row {id} {} from the table's last write", format_offset(offset));
        let fix = format!("{SET_THE_ZONE}, which seems to be at UTC{}", format_offset(own + offset));
        // After a row that has ended, the last write may have been a purge.
        let level = if is_ahead || is_pending(&last) { Level::Error } else { Level::Warning };
        findings.problem(level, CHECK, detail, fix);
    } else if is_ahead {
        let detail = format!("{zone} puts row {id} {} in the future", span(between(now, last.created_at)));
        findings.fail(CHECK, detail, format!("{SET_THE_ZONE}, or fix the writer's clock"));
    } else if (last.created_at - written.unwrap_or(now)).abs() <= SKEW {
        findings.ok(CHECK, format!("in {zone}, row {id} agrees with the server's clock"));
    } else {
        let age = span(between(last.created_at, now));
        findings.skip(CHECK, format!("in {zone}, row {id} was created {age} ago; only a newer row can confirm that"));
    }
}

/// The row's last write, unless that was a relay expiring it untried and long after its TTL. A relay stamps in the
/// configured zone, and with a wrong one it does just that to a new row.
fn last_stamp(row: &Row, ttl: Option<Duration>) -> Time {
    let is_untried = row.status == Some(Status::Expired) && row.retry_count == 0;
    let updated_at = row.updated_at.filter(|updated_at| !(is_untried && row.has_expired(ttl, *updated_at - SKEW)));
    updated_at.map_or(row.created_at, |updated_at| updated_at.max(row.created_at))
}

fn whole_offset(stamp: Time, written: Time) -> Option<TimeDelta> {
    zone_offset(stamp, written..=written).filter(|offset| (stamp - *offset - written).abs() <= COINCIDENCE)
}

/// If not, the row was backdated.
fn is_a_zones_offset(offset: TimeDelta, now: Time) -> bool {
    chrono_tz::TZ_VARIANTS.into_iter().any(|zone| offset_of(zone, now) == offset)
}
