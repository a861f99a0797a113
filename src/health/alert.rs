//! The alerts of `deploy/prometheus/alerts.yml` that one relay can judge by itself.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// The alert opens a ticket: delivery goes on.
    Warning,
    /// The alert pages: messages are being lost, or soon will be.
    Failing,
}

macro_rules! alerts {
    ($($name:ident = $level:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Alert { $($name,)* }

        impl Alert {
            #[cfg(test)]
            const ALL: &[Alert] = &[$(Alert::$name,)*];

            /// Also its heading in the runbook.
            pub fn name(self) -> &'static str {
                match self { $(Alert::$name => concat!("OutboxRelay", stringify!($name)),)* }
            }

            pub fn level(self) -> Level {
                match self { $(Alert::$name => Level::$level,)* }
            }
        }
    };
}

alerts! {
    DatabaseDown = Failing,
    RowsExpiring = Failing,
    CredentialsFailing = Failing,
    DestinationDown = Failing,
    ConfigurationIncomplete = Failing,
    TimeZoneWrong = Failing,
    RowsVanishing = Failing,
    Stalled = Failing,
    FallingBehind = Failing,
    MostRowsFailing = Failing,
    SomeRowsFailing = Warning,
    AttemptsFailing = Warning,
    RecipientsUnreachable = Warning,
    DestinationPaused = Warning,
    ReloadFailed = Warning,
    BinlogLost = Warning,
    BinlogLagging = Warning,
    BinlogMissingRows = Warning,
    RowsInSlowLane = Warning,
    PurgeIncomplete = Warning,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_is_judged_with_its_severity_unless_it_is_about_a_relay_that_is_gone() {
        let rules = include_str!("../../deploy/prometheus/alerts.yml").split("- alert: ").skip(1);
        let level = |rule: &str| if rule.contains("severity: page") { Level::Failing } else { Level::Warning };
        let mut rules: Vec<_> = rules.map(|rule| (rule.lines().next().unwrap(), level(rule))).collect();
        rules.retain(|(name, _)| {
            !["OutboxRelayDown", "OutboxRelayCrashLooping", "OutboxRelayReplicaDown"].contains(name)
        });

        assert_eq!(rules, Alert::ALL.iter().map(|alert| (alert.name(), alert.level())).collect::<Vec<_>>());
    }
}
