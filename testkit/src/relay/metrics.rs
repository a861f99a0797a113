//! Reads Prometheus's text format.

const PREFIX: &str = "outbox_relay_";

/// One scrape. Names may be given with or without `outbox_relay_`.
#[derive(Clone, Debug)]
pub struct Metrics {
    pub text: String,
}

impl Metrics {
    /// The sum of the series that have this name and at least these labels, if there are any.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let name = name.strip_prefix(PREFIX).unwrap_or(name);
        let value_if_matching = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (found, pairs) = series.split_once('{').unwrap_or((series, ""));
            let pairs = format!(",{pairs}");
            let matches = found.strip_prefix(PREFIX).unwrap_or(found) == name
                && labels.iter().all(|(label, value)| pairs.contains(&format!(",{label}={value:?}")));
            matches.then(|| value.parse::<f64>().expect("a sample's value"))
        };
        self.text.lines().filter_map(value_if_matching).reduce(|sum, value| sum + value)
    }
}
