//! Turns the load query's rows for one id into requests: one for each device, or else just one.

use super::{Destination, Request};
use crate::row::{AcceptedDevices, Cause, Failure, Fault, Source};

/// Each comes with the place of its source. A device that has accepted the message gets none.
pub fn requests<'a>(
    destination: &dyn Destination,
    sources: &'a [Source],
    accepted: &AcceptedDevices,
    make: impl Fn(&'a Source) -> Result<Request, Failure>,
) -> Vec<(usize, Result<Request, Failure>)> {
    let device = |source| destination.device(source);
    if sources.iter().any(|source| device(source).is_some()) {
        let is_wanted = |(place, source): &(usize, &'a Source)| {
            device(source).is_some_and(|token| {
                !accepted.contains(token) && sources[..*place].iter().all(|earlier| device(earlier) != Some(token))
            })
        };
        return sources.iter().enumerate().filter(is_wanted).map(|(place, source)| (place, make(source))).collect();
    }
    // A query that joins devices for FCM also returns a webhook's row once for each of them.
    let mut requests = sources.iter().map(make);
    let Some(first) = requests.next() else { return Vec::new() };
    let is_ambiguous = requests.any(|other| other != first);
    let several = "message.load returned several rows for this id, which make different messages; \
                   it must return one, or one for each FCM token";
    vec![(0, if is_ambiguous { Err(Cause::LoadFailed.because(Fault::Configuration, several)) } else { first })]
}
