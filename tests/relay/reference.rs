//! Keeps docs/configuration.md in step with the code.

use std::collections::BTreeSet;

use outbox_relay::config::Config;

const REFERENCE: &str = include_str!("../../docs/configuration.md");
const UNKNOWN: &str = "no_such_key";

fn parse(lines: &str) -> Result<Config, toml::de::Error> {
    toml::from_str(&format!("{lines}\ndatabase.time_zone = 'UTC'"))
}

/// Every key under `path`, as the parser lists them when it meets one that it does not know.
fn keys_under(path: &str) -> BTreeSet<String> {
    // A table of a library's settings takes any key.
    let message =
        parse(&format!("{path}{UNKNOWN} = 1")).err().map(|error| error.message().to_owned()).unwrap_or_default();
    if message.starts_with("unknown field") {
        let names = message.split('`').skip(3).step_by(2);
        names.flat_map(|name| keys_under(&format!("{path}{name}."))).collect()
    } else if message.contains("expected struct") {
        keys_under(&format!("{path}NAME."))
    } else {
        BTreeSet::from([path.trim_end_matches('.').to_owned()])
    }
}

/// The key and the default of each table row that describes a key.
fn documented() -> impl Iterator<Item = (&'static str, &'static str)> {
    REFERENCE.lines().filter_map(|line| {
        let mut cells = line.strip_prefix("| `")?.split('|').map(str::trim);
        let key = cells.next()?.strip_suffix('`')?;
        key.contains('.').then_some((key, cells.next()?))
    })
}

#[test]
fn the_reference_lists_exactly_the_keys_that_exist() {
    let listed: BTreeSet<_> = documented().map(|(key, _)| key.to_owned()).collect();
    assert_eq!(listed, keys_under(""));
}

#[test]
fn writing_out_a_documented_default_changes_nothing() {
    let mut checked = 0;
    for (key, default) in documented() {
        let Some(value) = default.strip_prefix('`').and_then(|cell| cell.strip_suffix('`')) else {
            continue;
        };
        if value.parse::<toml::Value>().is_err() {
            continue;
        }
        let (section, _) = key.rsplit_once('.').unwrap();
        let left_out = if section == "database" { String::new() } else { format!("{section} = {{}}") };
        let written = parse(&format!("{key} = {value}")).unwrap();
        assert_eq!(format!("{written:?}"), format!("{:?}", parse(&left_out).unwrap()), "{key}");
        checked += 1;
    }
    assert!(checked > 30, "only {checked} defaults were found in the reference");
}
