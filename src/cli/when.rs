//! A moment, as an operator writes it.

use std::str::FromStr;

use anyhow::Context;
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};
use chrono_tz::Tz;

use crate::{config::Span, row::Time};

#[derive(Debug, Clone, Copy)]
pub enum When {
    Ago(Span),
    /// With its offset, as `list` prints it.
    Instant(Time),
    Local(NaiveDateTime),
    Today(NaiveTime),
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00"));
        let local = || Some(date.parse::<NaiveDate>().ok()?.and_time(time.parse().ok()?));
        (text.parse().ok().map(Self::Ago))
            .or_else(|| DateTime::parse_from_rfc3339(text).ok().map(|time| Self::Instant(time.to_utc())))
            .or_else(|| local().map(Self::Local))
            .or_else(|| text.parse().ok().map(Self::Today))
            .ok_or_else(|| {
                r#"write an age such as "5m" or "2h", or a time such as "2027-01-31 14:00" or "14:00""#.into()
            })
    }
}

impl When {
    /// A time that occurs twice, when daylight saving ends, is its first.
    pub fn instant(self, now: Time, zone: Tz) -> anyhow::Result<Time> {
        let local = match self {
            Self::Ago(age) => return Ok(now - *age),
            Self::Instant(time) => return Ok(time),
            Self::Local(local) => local,
            Self::Today(time) => now.with_timezone(&zone).date_naive().and_time(time),
        };
        let time = local.and_local_timezone(zone).earliest();
        Ok(time
            .with_context(|| format!("the clocks in {zone} skip {local}; give a time an hour earlier or later"))?
            .to_utc())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_a_date_and_a_time_are_read_in_the_tables_zone() {
        let now: Time = "2027-01-31T16:00:00Z".parse().unwrap();
        for (text, expected) in [
            ("2h", "2027-01-31T14:00:00Z"),
            ("2027-01-20", "2027-01-19T15:00:00Z"),
            ("2027-01-20 14:03", "2027-01-20T05:03:00Z"),
            (" 2027-01-20T14:03:07.5 ", "2027-01-20T05:03:07.5Z"),
            ("2027-01-20 14:03:00+01:00", "2027-01-20T13:03:00Z"),
            ("00:30", "2027-01-31T15:30:00Z"),
        ] {
            let instant = text.parse::<When>().unwrap().instant(now, chrono_tz::Asia::Seoul).unwrap();
            assert_eq!(instant, expected.parse::<Time>().unwrap(), "{text}");
        }
        for text in ["5", "5M", "20/01/2027", "2027-02-30", "25:00", ""] {
            assert!(text.parse::<When>().is_err(), "{text}");
        }
        let skipped = "2027-03-14 02:30".parse::<When>().unwrap().instant(now, chrono_tz::America::New_York);
        assert!(skipped.unwrap_err().to_string().contains("skip"));
    }
}
