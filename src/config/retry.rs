//! The `[retry]` section. Left out, it gives no row up for its age or for a failure that may pass.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use super::Span;
use crate::row::{Policies, Policy};

const BACKOFF: [Span; 3] = [Span::seconds::<30>(), Span::seconds::<120>(), Span::seconds::<300>()];
const SLOW_LANE: Span = Span::seconds::<300>();

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    backoff: Option<Vec<Span>>,
    slow_lane: Option<Span>,
    ttl: Option<Span>,
    kinds: BTreeMap<String, KindRetry>,
}

/// What a kind leaves out, it takes from `[retry]`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct KindRetry {
    backoff: Option<Vec<Span>>,
    slow_lane: Option<Span>,
    ttl: Option<Span>,
}

impl Retry {
    pub fn policies(&self) -> Policies {
        let by_kind = self.kinds.iter().map(|(name, kind)| (name.clone(), self.policy(kind))).collect();
        Policies::new(self.policy(&KindRetry::default()), by_kind)
    }

    fn policy(&self, kind: &KindRetry) -> Policy {
        let backoff = kind.backoff.as_deref().or(self.backoff.as_deref());
        // Whoever lists the steps means the last one to be the last.
        let slow_lane = kind.slow_lane.or(self.slow_lane).or(backoff.is_none().then_some(SLOW_LANE));
        Policy {
            backoff: backoff.unwrap_or(&BACKOFF).iter().map(|step| **step).collect(),
            slow_lane: unless_zero(slow_lane),
            ttl: unless_zero(kind.ttl.or(self.ttl)),
        }
    }
}

fn unless_zero(span: Option<Span>) -> Option<Duration> {
    span.map(|span| *span).filter(|duration| !duration.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_given_up_only_where_the_config_asks_for_it() {
        // The config; then the steps, the slow lane and the TTL of the kind K, in seconds.
        let cases = [
            ("", (3, Some(300), None)),
            ("ttl = '1h'", (3, Some(300), Some(3600))),
            ("backoff = ['1s']", (1, None, None)),
            ("slow_lane = 0", (3, None, None)),
            ("backoff = []\nslow_lane = '1m'", (0, Some(60), None)),
            ("kinds.K.backoff = ['1s']", (1, None, None)),
            ("slow_lane = '1m'\nkinds.K.backoff = ['1s']", (1, Some(60), None)),
            ("ttl = '1h'\nkinds.K.ttl = 0", (3, Some(300), None)),
            ("kinds.OTHER = { backoff = [], ttl = '1s' }", (3, Some(300), None)),
        ];
        for (text, expected) in cases {
            let policies = toml::from_str::<Retry>(text).unwrap().policies();
            let Policy { backoff, slow_lane, ttl } = policies.of(Some("K"));
            let [slow_lane, ttl] = [slow_lane, ttl].map(|span| span.map(|span| span.as_secs()));
            assert_eq!((backoff.len(), slow_lane, ttl), expected, "{text}");
            assert_eq!(policies.unloaded.ttl.is_none(), ttl.is_none(), "{text}");
        }
    }
}
