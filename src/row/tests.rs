use std::collections::HashMap;

use chrono::TimeDelta;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn at(seconds: i64) -> Time {
    Time::from_timestamp(1_800_000_000 + seconds, 0).unwrap()
}

fn new_row() -> Row {
    Row { next_retry_at: Some(at(60)), ..Row::new(RowId::Integer(1), at(0)) }
}

fn written_at(seconds: i64) -> Row {
    Row { created_at: at(seconds), next_retry_at: Some(at(seconds + 60)), ..new_row() }
}

fn rental_policy() -> Policy {
    Policy {
        backoff: [30, 120, 300].map(Duration::from_secs).into(),
        slow_lane: None,
        ttl: Some(Duration::from_secs(600)),
    }
}

fn rules(policy: Policy) -> Rules {
    Rules {
        guards_zone: true,
        zone: chrono_tz::Asia::Seoul,
        head_start: Duration::from_secs(60),
        lease: Duration::from_secs(45),
        policies: Policies::new(policy, HashMap::new()),
    }
}

/// The row as a relay in Seoul's zone would read it.
fn decoded(row: Row) -> Row {
    let mark = zone_mark(chrono_tz::Asia::Seoul);
    Row { state: RowState::decode(row.status, row.retry_count, row.last_error.as_deref(), &mark), ..row }
}

fn apply(row: &Row, change: Change) -> Row {
    decoded(Row {
        status: Some(change.status),
        retry_count: change.retry_count,
        next_retry_at: change.next_retry_at.or(row.next_retry_at),
        last_error: change.last_error,
        ..row.clone()
    })
}

/// Shows the guard one claim's rows, each shifted by so many minutes. Returns the offset that it suspects for each.
fn suspected(guard: &mut ZoneGuard, minutes: impl IntoIterator<Item = i64>) -> Vec<Option<i64>> {
    let shifts: Vec<_> = minutes.into_iter().map(TimeDelta::minutes).collect();
    guard.observe(shifts.iter().copied());
    shifts.into_iter().map(|shift| guard.wrong_zone(shift).map(|offset| offset.num_minutes())).collect()
}

fn suspected_alone(commit_time: CommitTime, row: &Row, now: Time) -> Option<TimeDelta> {
    let (mut guard, shift) = (ZoneGuard::default(), commit_time.shift(row, now)?);
    guard.observe([shift].into_iter());
    guard.wrong_zone(shift)
}

fn failing(fault: Fault) -> Outcome {
    Err(Cause::Unavailable.because(fault, "test"))
}

#[test]
fn the_rental_schedule_retries_three_times_and_then_fails() {
    let (mut row, mut now, mut tries) = (new_row(), at(0), Vec::new());
    while row.status == Some(Status::Pending) {
        tries.push(now);
        row = apply(&row, after_attempt(&row, &failing(Fault::Row), &rental_policy(), now, 0.5).change);
        now = row.next_retry_at.unwrap();
    }
    assert_eq!(tries, [at(0), at(30), at(150), at(450)]);
    assert_eq!((row.status, row.retry_count), (Some(Status::Failed), 3));
}

#[test]
fn only_a_new_row_within_the_head_start_goes_early() {
    let judge = |row| rules(rental_policy()).judge(&decoded(row), at(0), None);
    assert_eq!(judge(Row { next_retry_at: Some(at(61)), ..new_row() }), ClaimAction::Send);
    assert_eq!(judge(Row { next_retry_at: Some(at(62)), ..new_row() }), ClaimAction::Leave(Some(at(62))));
    assert_eq!(judge(Row { retry_count: 1, ..new_row() }), ClaimAction::Leave(Some(at(60))));
    assert_eq!(judge(Row { last_error: Some("TIMEOUT".into()), ..new_row() }), ClaimAction::Leave(Some(at(60))));
    assert_eq!(judge(Row { deliver_at: Some(at(5)), ..new_row() }), ClaimAction::Postpone(at(5)));
}

#[test]
fn a_held_row_stays_until_the_zone_changes() {
    let (rules, row) = (rules(rental_policy()), written_at(-9 * 3600));
    let ClaimAction::Settle(hold) = rules.judge(&row, at(1), Some(TimeDelta::hours(-9))) else { panic!("not held") };
    let held = apply(&row, hold.change);
    assert!(held.last_error.as_ref().unwrap().contains("-09:00"));
    assert_eq!(rules.judge(&held, at(5000), None), ClaimAction::Leave(None));
    assert_eq!(RowState::decode(held.status, 0, held.last_error.as_deref(), &zone_mark(chrono_tz::UTC)), RowState::New);
}

#[test]
fn a_row_is_held_only_where_a_wrong_zone_would_harm_it() {
    let is_held = |ttl_hours: Option<u64>, hours, deliver_at| {
        let policy = Policy { ttl: ttl_hours.map(|hours| Duration::from_secs(hours * 3600)), ..rental_policy() };
        let row = Row { deliver_at, ..written_at(hours * 3600) };
        rules(policy).judge(&row, at(0), Some(TimeDelta::hours(hours))) != ClaimAction::Send
    };
    assert!(is_held(Some(1), -9, None) && is_held(Some(24), 9, None) && is_held(None, -9, Some(at(-3600))));
    assert!(!is_held(Some(24), -9, None) && !is_held(None, -9, None) && !is_held(None, 9, None));
}

#[test]
fn the_zone_is_suspected_while_new_rows_agree() {
    let mut guard = ZoneGuard::default();
    // The third is from a slow transaction, and the fourth is backdated.
    assert_eq!(suspected(&mut guard, [-540, -540, -544, -720]), [Some(-540), Some(-540), Some(-540), None]);
    assert_eq!(suspected(&mut guard, [-540]), [Some(-540)]);
    assert!(!guard.take_cleared());
    assert_eq!(suspected(&mut guard, [-540, 0]), [None, None]);
    assert!(guard.take_cleared() && !guard.take_cleared());
}

#[test]
fn offsets_that_differ_clear_the_suspicion() {
    let mut guard = ZoneGuard::default();
    assert_eq!(suspected(&mut guard, -120..=-2), [None; 119]);
    assert_eq!(suspected(&mut guard, [-60]), [Some(-60)]);
    assert!(!guard.take_cleared());
    assert_eq!(suspected(&mut guard, [-120]), [None]);
    assert!(guard.take_cleared());
}

#[test]
fn a_hint_that_waited_does_not_look_like_a_wrong_zone() {
    assert_eq!(suspected_alone(CommitTime::CommittedAt(at(0)), &written_at(-30), at(870)), None);
}

#[test]
fn a_row_in_any_state_waits_for_its_deliver_at() {
    let rules = rules(rental_policy());
    let blocked = apply(&new_row(), rules.block(&new_row(), at(0)));
    let noted = decoded(Row { last_error: Some("the writer's note".into()), next_retry_at: None, ..new_row() });
    let lapsed = decoded(Row { retry_count: 1, next_retry_at: Some(at(0)), ..new_row() });
    for row in [new_row(), blocked, noted, lapsed].map(|row| Row { deliver_at: Some(at(3600)), ..row }) {
        assert_eq!(rules.judge(&row, at(5), None), ClaimAction::Postpone(at(3600)));
        let postponed = apply(&row, rules.postpone(&row, at(3600)));
        assert!(!postponed.is_in_flight(at(5)));
        assert_eq!(rules.judge(&postponed, at(5), None), ClaimAction::Leave(Some(at(3600))));
        assert_eq!(rules.judge(&postponed, at(3600), None), ClaimAction::Send);
    }
}

#[test]
fn an_old_row_that_a_poll_already_saw_is_not_taken_for_a_wrong_zone() {
    let poll = |commit_time: CommitTime, second| {
        commit_time.after_poll(at(second), (second >= 60).then_some((at(60), at(60))))
    };
    for first_poll in [0, 3600] {
        let commit_time = (first_poll..=3600).fold(CommitTime::Unknown, poll);
        assert_eq!(commit_time.shift(&new_row(), at(3600)), None);
    }
}

#[test]
fn a_row_is_known_to_be_new_even_if_every_poll_sees_rows_from_its_wrong_zone() {
    let (seen, new) = (written_at(-3600), written_at(-3599));
    let poll = |commit_time: CommitTime, second, last: &Row| {
        commit_time.after_poll(at(second), seen.next_retry_at.zip(last.next_retry_at))
    };
    let commit_time = poll(poll(CommitTime::Unknown, 0, &seen), 1, &new);
    assert_eq!(commit_time.shift(&seen, at(1)), None);
    assert_eq!(commit_time.shift(&new, at(1)), Some(TimeDelta::hours(-1)));
}

/// What can happen to a claim: an outcome, or `None` for a crash.
fn events() -> impl Strategy<Value = Vec<(Option<Outcome>, u64, f64)>> {
    use Fault::*;
    let faults = vec![Row, Row, Row, Unknown, Permanent, DeadToken, Destination, SuspectKey, Configuration, Nobody];
    let failure = (prop::sample::select(faults), prop::option::weighted(0.2, 0..900_u64)).prop_map(|(fault, wait)| {
        Err(Cause::Unavailable.because(fault, "test").retry_after(wait.map(Duration::from_secs)))
    });
    let outcome = prop_oneof![1 => Just(Some(Ok(()))), 3 => Just(None), 12 => failure.prop_map(Some)];
    prop::collection::vec((outcome, 0..15_000_u64, 0.0..=1.0), 1..40)
}

fn policies() -> impl Strategy<Value = Policy> {
    let seconds = |range: std::ops::Range<u64>| range.prop_map(Duration::from_secs);
    (
        prop::collection::vec(seconds(1..300), 0..5),
        prop::option::of(seconds(1..300)),
        prop::option::of(seconds(1..3000)),
    )
        .prop_map(|(backoff, slow_lane, ttl)| Policy { backoff, slow_lane, ttl })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_life_keeps_the_promises(policy in policies(), events in events()) {
        let rules = rules(policy.clone());
        let (mut row, mut now) = (new_row(), at(0));
        let expiry = row.expiry(policy.ttl).unwrap_or(Time::MAX_UTC);
        for (outcome, millis, jitter) in events {
            match rules.judge(&row, now, None) {
                ClaimAction::Send => prop_assert!(now < expiry, "sent late"),
                ClaimAction::Settle(settlement) => {
                    prop_assert!(now >= expiry && settlement.change.status == Status::Expired, "expired early");
                    break;
                }
                other => prop_assert!(false, "a due row got {other:?}"),
            }

            let leased = apply(&row, rules.lease(&row, now));
            let just_before_the_end = now + rules.lease - Duration::from_micros(1);
            prop_assert!(leased.is_in_flight(just_before_the_end));
            prop_assert_eq!(rules.judge(&leased, just_before_the_end, None), ClaimAction::Leave(leased.next_retry_at));
            let Some(outcome) = outcome else {
                (now, row) = (leased.next_retry_at.unwrap(), leased);
                continue;
            };

            now += Duration::from_millis(millis);
            let Settlement { disposition, change, .. } = after_attempt(&row, &outcome, &policy, now, jitter);
            let settled = apply(&leased, change);
            let step = policy.backoff.get(row.retry_count as usize).copied().or(policy.slow_lane);
            prop_assert_eq!(settled.retry_count, row.retry_count + u32::from(disposition == Disposition::Retry));
            prop_assert_eq!(disposition == Disposition::Sent, outcome.is_ok());
            prop_assert_eq!(settled.cause().is_none(), outcome.is_ok());
            prop_assert!(settled.state != RowState::Leased);
            let Err(failure) = outcome else { break };
            let asked = failure.retry_after.unwrap_or_default();
            let spends = matches!(failure.fault, Fault::Row);
            let due = settled.next_retry_at.unwrap();
            match disposition {
                Disposition::Retry => {
                    let (wait, step) = (between(now, due), step.unwrap());
                    prop_assert!(spends && due < expiry && wait >= asked);
                    prop_assert!(wait >= step.mul_f64(0.799) && wait <= step.mul_f64(1.201).max(asked));
                }
                Disposition::HandedBack => prop_assert!(!spends && due <= expiry && due >= (now + asked).min(expiry)),
                Disposition::Failed => {
                    prop_assert!(matches!(failure.fault, Fault::Permanent | Fault::DeadToken) || (spends && step.is_none()));
                    break;
                }
                Disposition::Expired => {
                    prop_assert!(spends && now + step.unwrap().max(asked) >= expiry);
                    break;
                }
                Disposition::Sent | Disposition::Held => prop_assert!(false, "a failure got {disposition:?}"),
            }
            (now, row) = (due.max(now), settled);
        }
    }

    #[test]
    fn an_ended_row_is_never_claimed(status in prop::sample::select(Status::ENDED.to_vec()), now in -9000..9000_i64) {
        let row = decoded(Row { status: Some(status), ..new_row() });
        prop_assert_eq!(rules(rental_policy()).judge(&row, at(now), None), ClaimAction::Leave(None));
    }

    #[test]
    fn a_lone_new_row_is_suspected_exactly_when_it_is_off_by_a_zone_offset(quarters in -104..=104_i64, skew in -440..440_i64) {
        let row = written_at(quarters * 900 + skew);
        let expected = (quarters != 0 && skew.abs() <= 60).then(|| TimeDelta::minutes(quarters * 15));
        prop_assert_eq!(suspected_alone(CommitTime::CommittedAt(at(0)), &row, at(0)), expected);
        let polled = CommitTime::Unknown.after_poll(at(0), None).after_poll(at(0), row.next_retry_at.filter(|due| *due <= at(0)).map(|due| (due, due)));
        prop_assert_eq!(suspected_alone(polled, &row, at(0)), expected);
    }
}
