//! The policy's five rules, as seeded properties. The fifth, on tokens, is beside FCM's own part of it.

use std::{cell::Cell, cmp::Reverse, collections::BinaryHeap, rc::Rc, time::Duration};

use fastrand::Rng;

use super::simulation::{Receiver, Run, Scenario, any_magnitude, exponential, for_seeds, scenario, simulate, stream};
use crate::row::{Cause, Fault, Outcome, Policy, Status};

const SECOND: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(1);

fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

/// A way to fail that proves nothing by itself.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Refusal {
    /// As 400, 401, 404 or 500.
    Plain,
    /// As 429 or 503.
    Busy,
    BusyForAMinute,
    Hang,
}

impl Refusal {
    fn any(rng: &mut Rng) -> Self {
        [Self::Plain, Self::Busy, Self::BusyForAMinute, Self::Hang][rng.usize(..4)]
    }

    fn reply(self, latency: Duration) -> (Duration, Outcome) {
        let busy = Cause::Unavailable.because(Fault::Overload, "");
        match self {
            Self::Plain => (latency, Err(Cause::Rejected.because(Fault::Unknown, ""))),
            Self::Busy => (latency, Err(busy)),
            Self::BusyForAMinute => (latency, Err(busy.retry_after(Some(SECOND * 60)))),
            Self::Hang => (Duration::MAX, Ok(())),
        }
    }
}

fn refusing(
    refusal: Refusal,
    latency: Duration,
    mut refuses: impl FnMut(Duration, usize) -> bool + 'static,
) -> Receiver {
    Box::new(move |now, row| if refuses(now, row) { refusal.reply(latency) } else { (latency, Ok(())) })
}

#[track_caller]
fn assert_prompt(run: &Run, is_good: impl Fn(usize) -> bool) {
    for (number, trace) in run.rows.iter().enumerate().filter(|(number, _)| is_good(*number)) {
        let wait = trace.tries.first().map(|at| *at - trace.committed_at);
        assert!(wait.is_some_and(|wait| wait < SECOND), "row {number} waited {wait:?}");
        assert_eq!((trace.row.status, trace.tries.len()), (Some(Status::Sent), 1), "row {number}");
    }
}

fn last_end(run: &Run) -> Duration {
    run.rows.iter().map(|trace| trace.ended_at.expect("every row has ended")).max().unwrap()
}

#[test]
fn while_other_rows_are_accepted_a_failure_and_its_retry_after_are_the_rows_own() {
    for_seeds(60, |rng| {
        let (rate, one_in, refusal) = (any_magnitude(rng, 2.0..3000.0), rng.usize(3..30), Refusal::any(rng));
        let latency = seconds(any_magnitude(rng, 0.001..0.1));
        // Requests that hang must fit under the ceiling.
        let rate = if refusal == Refusal::Hang { rate.min(15.0 * one_in as f64) } else { rate };
        println!("{rate:.1} a second, one in {one_in} gets {refusal:?}, replies take {latency:?}");
        let mut commits = stream(rng, SECOND, (rate * 3.0) as usize + 100, rate);
        let (bad_rows, tail) = (commits.len(), commits[commits.len() - 1]);
        commits.extend(stream(rng, tail, 2500, 5.0));
        let is_bad = move |row: usize| row < bad_rows && row % one_in == 1;

        let receiver = refusing(refusal, latency, move |_, row| is_bad(row));
        let run = simulate(scenario(rng, commits, receiver, SECOND));

        assert_prompt(&run, |row| !is_bad(row));
        assert_eq!(run.outages, []);
        for trace in run.rows.iter().enumerate().filter(|(row, _)| is_bad(*row)).map(|(_, trace)| trace) {
            assert_eq!((trace.row.status, trace.row.retry_count), (Some(Status::Failed), 3), "{:?}", trace.tries);
            let is_patient = trace.tries.windows(2).all(|pair| pair[1] - pair[0] >= SECOND * 60);
            assert!(is_patient || refusal != Refusal::BusyForAMinute);
        }
    });
}

#[test]
fn a_refusal_of_every_sender_stops_all_requests_for_as_long_as_it_asks() {
    for_seeds(20, |rng| {
        let rate = any_magnitude(rng, 1.0..100.0);
        let commits = stream(rng, Duration::ZERO, (rate * 70.0) as usize, rate);
        let quota = Cause::RateLimited.because(Fault::Destination, "").retry_after(Some(SECOND * 60));
        let mut quota = Some(quota);
        let receiver = Box::new(move |_, row| (QUICK, quota.take_if(|_| row == 5).map_or(Ok(()), Err)));

        let run = simulate(scenario(rng, commits, receiver, SECOND * 60));

        let refused_at = run.rows[5].tries[0] + QUICK * 2;
        assert_eq!(run.requests_between(refused_at, refused_at + SECOND * 59), 0);
        assert_eq!((run.count(Status::Sent), run.retries_spent()), (run.rows.len(), 0));
    });
}

#[test]
fn a_new_row_goes_within_a_second_however_many_rows_have_failed() {
    for_seeds(120, |rng| {
        let (bad_rows, refusal) = (any_magnitude(rng, 1.0..5000.0) as usize, Refusal::any(rng));
        let (gap, together) = (any_magnitude(rng, 0.1..3600.0), rng.usize(1..20));
        let (latency, is_hinted) = (seconds(any_magnitude(rng, 0.001..0.1)), rng.bool());
        println!(
            "{bad_rows} get {refusal:?}, then {together} good each {gap:.1} s, replies take {latency:?}, {is_hinted}"
        );
        let mut commits = vec![SECOND; bad_rows];
        let rounds = if gap > 60.0 { 2 } else { 8 };
        commits.extend((1..=rounds).flat_map(|round| vec![SECOND + seconds(gap) * round; together]));

        let receiver = refusing(refusal, latency, move |_, row| row < bad_rows);
        let run = simulate(Scenario { is_hinted, ..scenario(rng, commits, receiver, SECOND * 2) });

        assert_prompt(&run, |row| row >= bad_rows);
    });
}

#[test]
fn good_rows_keep_their_latency_even_if_most_rows_are_bad() {
    for_seeds(30, |rng| {
        let (rate, one_in) = (any_magnitude(rng, 0.01..1000.0), rng.usize(2..=20));
        let refusal = [Refusal::Plain, Refusal::Busy][rng.usize(..2)];
        // With so few successes, these look like a receiver that has one worker.
        let rate = if refusal == Refusal::Busy { rate.min(100.0) } else { rate };
        println!("{rate:.2} a second, all but one in {one_in} get {refusal:?}");
        let commits = stream(rng, SECOND, (rate * 10.0) as usize + 100, rate);

        let receiver = refusing(refusal, QUICK * 5, move |_, row| row % one_in != 0);
        let run = simulate(scenario(rng, commits, receiver, SECOND));

        assert_prompt(&run, |row| row % one_in == 0);
    });
}

#[test]
fn an_outage_gets_only_probes_and_ends_no_row() {
    for_seeds(80, |rng| {
        let (rate, refusal) = (any_magnitude(rng, 1.0 / 3600.0..2000.0), Refusal::any(rng));
        let length = seconds((10.0 / rate).max(45.0));
        let outage = SECOND * 5..SECOND * 5 + length;
        println!("{rate:.4} a second, {refusal:?} for {length:?}");
        let mut commits = stream(rng, Duration::ZERO, (rate * outage.end.as_secs_f64()).min(20_000.0) as usize, rate);
        commits.retain(|at| *at < outage.end);
        let is_down = outage.clone();
        let receiver = refusing(refusal, QUICK * 5, move |now, _| is_down.contains(&now));
        let scenario = scenario(rng, commits, receiver, Duration::ZERO);

        let run = simulate(Scenario { until: outage.end + SECOND * 150, ..scenario });

        let settled = outage.start + SECOND * 20;
        let requests = run.requests_between(settled, outage.end) as f64;
        assert!(requests <= 64.0 + 4.0 * (outage.end - settled).as_secs_f64(), "{requests} requests");
        // The first row to fail may be a lone one for a long time.
        let harmed: Vec<_> = run.rows.iter().filter(|trace| trace.row.retry_count > 0).collect();
        assert!(harmed.len() <= 1, "{} rows spent a retry", harmed.len());
        assert!(run.count(Status::Sent) + usize::from(rate < 2.0) >= run.rows.len());
        assert_eq!(run.outages.last().map(|(_, is_down)| *is_down), Some(false));
    });
}

#[test]
fn stray_successes_do_not_end_an_outage() {
    for_seeds(60, |rng| {
        let (backlog, rate) = (any_magnitude(rng, 20.0..3000.0) as usize, any_magnitude(rng, 0.05..200.0));
        let (gap, refusal) = (seconds(2.0 + rng.f64() * 8.0), [Refusal::Plain, Refusal::Busy][rng.usize(..2)]);
        let rate = if rate * gap.as_secs_f64() < 8.0 { 0.0 } else { rate };
        println!("{backlog} rows and {rate:.1} a second get {refusal:?}, but one each {gap:?}");
        let end = SECOND * 60;
        let mut commits = vec![Duration::ZERO; backlog];
        commits.extend(stream(rng, Duration::ZERO, (rate * 60.0) as usize, rate));
        let mut next_pass = if rng.bool() { gap } else { Duration::ZERO };
        let refuses = move |now, _| {
            let passes = now >= next_pass;
            next_pass = if passes { now + gap } else { next_pass };
            now < end && !passes
        };
        let scenario = scenario(rng, commits, refusing(refusal, QUICK * 5, refuses), Duration::ZERO);

        let run = simulate(Scenario { until: end * 2, ..scenario });

        assert_eq!((run.count(Status::Sent), run.retries_spent()), (run.rows.len(), 0));
        let (requests, strays) = (run.requests_between(SECOND * 10, end), 50.0 / gap.as_secs_f64());
        assert!(requests as f64 <= 200.0 + 120.0 * strays, "{requests} requests");
        assert!(run.outages.len() == 2 || backlog < 50, "{:?}", run.outages);
    });
}

#[test]
fn a_destination_that_comes_and_goes_ends_no_row() {
    for_seeds(60, |rng| {
        let (up, down) = (any_magnitude(rng, 0.1..10.0), any_magnitude(rng, 1.5..20.0));
        let (rate, refusal) = (any_magnitude(rng, 5.0..300.0), [Refusal::Plain, Refusal::Busy][rng.usize(..2)]);
        println!("{rate:.1} a second, up for {up:.1} s and {refusal:?} for {down:.1} s");
        let commits = stream(rng, Duration::ZERO, (rate * 60.0) as usize, rate);
        let refuses = move |now: Duration, _| now < SECOND * 60 && now.as_secs_f64() % (up + down) > up;

        let run = simulate(scenario(rng, commits, refusing(refusal, QUICK * 5, refuses), SECOND * 60));

        assert_eq!(run.count(Status::Sent), run.rows.len());
        assert!(run.retries_spent() as usize <= run.rows.len() / 20 + 60, "{} retries", run.retries_spent());
    });
}

#[test]
fn a_lone_failing_row_follows_its_schedule() {
    for_seeds(40, |rng| {
        let backoff: Vec<_> = (0..rng.usize(..50)).map(|_| seconds(any_magnitude(rng, 0.2..60.0))).collect();
        let (good_rows, refusal) = (rng.usize(..3), [Refusal::Plain, Refusal::Busy][rng.usize(..2)]);
        let mut commits = vec![Duration::ZERO; good_rows];
        commits.push(seconds(any_magnitude(rng, 0.1..60.0)));
        let scenario = scenario(rng, commits, refusing(refusal, QUICK, move |_, row| row == good_rows), SECOND * 4000);
        let retries = Policy { backoff: backoff.clone(), slow_lane: None, ttl: None };

        let run = simulate(Scenario { retries, ..scenario });

        let trace = &run.rows[good_rows];
        assert_eq!((trace.row.status, trace.tries.len()), (Some(Status::Failed), backoff.len() + 1));
        for (pair, step) in trace.tries.windows(2).zip(backoff) {
            assert!(
                (step.mul_f64(0.8)..step.mul_f64(1.2) + QUICK * 110).contains(&(pair[1] - pair[0])),
                "{pair:?}, {step:?}"
            );
        }
        assert_eq!(run.outages, []);
    });
}

/// Returns the receiver, and its count of the requests that it worked on.
fn with_workers(
    workers: usize,
    mut latency: impl FnMut() -> Duration + 'static,
    queues: bool,
) -> (Receiver, Rc<Cell<usize>>) {
    let mut free_at: BinaryHeap<_> = vec![Reverse(Duration::ZERO); workers].into();
    let worked_on = Rc::new(Cell::new(0));
    let count = worked_on.clone();
    let receiver = move |now: Duration, _| {
        let mut first = free_at.peek_mut().unwrap();
        if first.0 > now && !queues {
            return Refusal::Busy.reply(QUICK);
        }
        first.0 = first.0.max(now) + latency();
        count.set(count.get() + 1);
        (first.0 - now, Ok(()))
    };
    (Box::new(receiver), worked_on)
}

#[test]
fn a_small_receiver_is_kept_busy_and_not_overrun() {
    for_seeds(80, |rng| {
        let (workers, queues) = (any_magnitude(rng, 2.0..300.0) as usize, rng.bool());
        let (latency, is_hinted) = (seconds(any_magnitude(rng, 0.03..0.5)), rng.bool());
        let timeout = if workers >= 10 && rng.bool() { SECOND * 3 } else { SECOND * 15 };
        println!("{workers} workers take {latency:?}, queueing: {queues}, hinted: {is_hinted}, timeout {timeout:?}");
        let rows = (workers * 250).clamp(1000, 20_000);
        let (receiver, worked_on) = with_workers(workers, move || latency, queues);
        let at_capacity = latency * rows as u32 / workers as u32;
        let scenario = scenario(rng, vec![Duration::ZERO; rows], receiver, at_capacity * 3);

        let run = simulate(Scenario { timeout, is_hinted, ..scenario });

        assert_eq!(run.count(Status::Sent), rows);
        // The last row that was refused waits for a second.
        assert!((last_end(&run) - SECOND).mul_f64(0.8) < at_capacity, "{:?} for {at_capacity:?}", last_end(&run));
        assert!(worked_on.get() < rows + rows / 100, "{} were doubled", worked_on.get() - rows);
        let requests = run.requests_between(Duration::ZERO, Duration::MAX);
        assert!(requests < rows * 5 / 4, "{requests} requests");
        assert!(run.retries_spent() as usize <= rows / 100, "{} retries", run.retries_spent());
    });
}

#[test]
fn a_small_receiver_is_not_overrun_when_its_reply_times_vary() {
    for_seeds(20, |rng| {
        let (workers, mean) = (any_magnitude(rng, 4.0..100.0) as usize, any_magnitude(rng, 0.03..0.3));
        println!("{workers} workers take {mean:.3} s on average");
        let rows = (workers * 250).clamp(1000, 20_000);
        let mut times = rng.fork();
        let (receiver, _) = with_workers(workers, move || seconds(mean * exponential(&mut times)), false);
        let at_capacity = seconds(mean) * rows as u32 / workers as u32;

        let run = simulate(scenario(rng, vec![Duration::ZERO; rows], receiver, at_capacity * 3));

        let requests = run.requests_between(Duration::ZERO, Duration::MAX);
        assert!(requests < rows * 5 / 4, "{requests} requests");
        assert!(last_end(&run).mul_f64(0.6) < at_capacity, "{:?} for {at_capacity:?}", last_end(&run));
        assert_eq!(run.count(Status::Sent), rows);
    });
}

#[test]
fn a_small_receiver_is_not_overrun_when_the_network_is_uneven() {
    for_seeds(20, |rng| {
        let (workers, latency) = (any_magnitude(rng, 4.0..100.0) as usize, any_magnitude(rng, 0.03..0.3));
        let period = latency * any_magnitude(rng, 0.2..1.5);
        println!("{workers} workers take {latency:.3} s, and replies come back in bunches, each {period:.3} s");
        let rows = (workers * 250).clamp(1000, 20_000);
        let (mut receiver, _) = with_workers(workers, move || seconds(latency), false);
        let mut luck = rng.fork();
        let uneven = Box::new(move |now: Duration, row| {
            // One in ten is overtaken on its way, and finds no free worker.
            let (delay, outcome) = if luck.u8(..10) == 0 { Refusal::Busy.reply(QUICK) } else { receiver(now, row) };
            let back = ((now + delay).as_secs_f64() / period).ceil() * period + luck.f64() * period / 2.0;
            (seconds(back).saturating_sub(now), outcome)
        });

        let run = simulate(scenario(rng, vec![Duration::ZERO; rows], uneven, SECOND * 600));

        let requests = run.requests_between(Duration::ZERO, Duration::MAX);
        assert!(requests < rows * 13 / 10, "{requests} requests");
        assert_eq!(run.count(Status::Sent), rows);
    });
}

#[test]
fn a_fast_destination_reaches_full_speed_within_a_second() {
    for_seeds(20, |rng| {
        let (latency, one_in) = (seconds(any_magnitude(rng, 0.001..0.1)), rng.usize(10..1000));
        let refusal = [Refusal::Plain, Refusal::Busy][rng.usize(..2)];
        println!("replies take {latency:?}, one in {one_in} gets {refusal:?}");
        let receiver = refusing(refusal, latency, move |_, row| row % one_in == 0);

        let run = simulate(scenario(rng, vec![Duration::ZERO; 15_000], receiver, SECOND));

        assert!(run.limits.iter().any(|(_, limit)| *limit > 1300), "{:?}", run.limits);
    });
}

#[test]
fn the_limit_follows_a_destination_that_turns_slow_without_being_full() {
    for_seeds(20, |rng| {
        let (rate, slow) = (any_magnitude(rng, 10.0..200.0), seconds(any_magnitude(rng, 0.3..4.0)));
        println!("{rate:.0} a second, and replies come to take {slow:?}");
        let commits = stream(rng, Duration::ZERO, (rate * 100.0) as usize, rate);
        let receiver = Box::new(move |now, _| (if now < SECOND * 5 { QUICK * 10 } else { slow }, Ok(())));

        let run = simulate(scenario(rng, commits, receiver, SECOND * 6));

        assert_prompt(&run, |row| row > (rate * 70.0) as usize);
    });
}

#[test]
fn a_limit_on_the_rate_ends_no_row() {
    for_seeds(40, |rng| {
        let (rate, burst) = (any_magnitude(rng, 2.0..500.0), any_magnitude(rng, 1.0..100.0));
        let (rows, asked_wait) = ((rate * 50.0) as usize, rng.bool().then_some(SECOND));
        println!("it takes {rate:.1} a second, {burst:.0} at once, and asks for {asked_wait:?}");
        let (mut tokens, mut last) = (burst, Duration::ZERO);
        let receiver = Box::new(move |now: Duration, _| {
            (tokens, last) = (burst.min(tokens + (now - last).as_secs_f64() * rate), now);
            let is_accepted = tokens >= 1.0;
            tokens -= f64::from(is_accepted);
            let refusal = || Cause::RateLimited.because(Fault::Overload, "").retry_after(asked_wait);
            (QUICK, is_accepted.then_some(()).ok_or_else(refusal))
        });

        let run = simulate(scenario(rng, vec![Duration::ZERO; rows], receiver, SECOND * 200));

        assert_eq!(run.count(Status::Sent), rows);
        assert!(run.retries_spent() as usize <= rows / 5, "{} retries", run.retries_spent());
    });
}

#[test]
fn rows_that_failed_in_an_outage_are_not_kept_behind_bad_ones_for_long() {
    for_seeds(20, |rng| {
        let (bad_rows, good_rows) = (rng.usize(2..100), rng.usize(1..20));
        let commits = [vec![Duration::ZERO; bad_rows], vec![SECOND * 600; good_rows]].concat();
        let receiver = refusing(Refusal::Plain, QUICK, move |now, row| row < bad_rows || now < SECOND * 640);

        let run = simulate(scenario(rng, commits, receiver, SECOND * (60 + 2 * bad_rows as u32)));

        assert_eq!(run.count(Status::Sent), good_rows);
    });
}
