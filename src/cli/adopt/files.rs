//! The two files that `adopt` writes. It replaces one only while nobody has edited it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};

use crate::{
    cli::output::escape,
    config::{Config, OnSent, read_text},
    store::adopt::{Adoption, Flags, NONE},
};

const SIGNATURE: &str =
    "Written by `outbox-relay adopt`, which replaces this file only while it is unedited. Checksum:";
/// Starts the comment that lets a later run go on with the same flags.
const FLAGS: &str = "Flags: ";
const COMPACT_JSON: &str = "# As from Debezium's outbox router, the JSON has no spaces.\ncompact_json = true\n";
const NEW_CONFIG: &str = "[database]\ntime_zone = 'UTC'";

pub struct Files {
    pub config_path: PathBuf,
    pub sql_path: PathBuf,
    /// The file as it is, or an empty one, with the environment's overrides.
    pub config: Config,
    /// This run's, and under them an earlier run's.
    pub flags: Flags,
    table: String,
    has_new_flags: bool,
    is_config_edited: bool,
}

impl Files {
    pub fn open(config_path: &Path, table: &str, given: Flags) -> anyhow::Result<Self> {
        let sql_path = config_path.with_extension("sql");
        ensure!(sql_path != config_path, "--config is the configuration; give it a name that ends in .toml");
        let text = existing(config_path)?;
        let config = Config::parse(config_path, text.as_deref().unwrap_or(NEW_CONFIG))?;
        let is_config_edited = text.as_deref().is_some_and(|text| !is_unedited(text));
        // An edited file is not written again, so its flags may be out of date.
        let sql = existing(&sql_path)?.filter(|_| text.is_some());
        let mut earlier =
            text.iter().chain(&sql).find(|it| is_unedited(it)).and_then(|it| flags_in(it)).unwrap_or_default();
        ensure!(
            text.is_none() || (config.outbox.table == table && !config.outbox.is_own_table()),
            "{} is not the configuration of `{table}`, and adopt never overwrites one; choose another --config",
            config_path.display()
        );
        if is_config_edited {
            earlier.key = Some(config.outbox.columns().ordering_key.unwrap_or(NONE.into()));
            earlier.on_sent = Some(config.outbox.on_sent.as_ref().map_or(NONE.into(), OnSent::to_string));
            if let Some(flag) = first_conflict(&given, &earlier, config.message.load.as_deref().unwrap_or_default()) {
                bail!(
                    "{} has been edited, and {flag} differs from it; change the file itself, or choose another --config",
                    config_path.display()
                );
            }
        }
        Ok(Self {
            config_path: config_path.to_owned(),
            sql_path,
            config,
            has_new_flags: given != Flags::default(),
            flags: Flags {
                payload: given.payload.or(earlier.payload),
                kind: given.kind.or(earlier.kind),
                key: given.key.or(earlier.key),
                pending: given.pending.or(earlier.pending),
                on_sent: given.on_sent.or(earlier.on_sent),
            },
            table: table.to_owned(),
            is_config_edited,
        })
    }

    /// Returns what it did.
    pub fn save(&self, adoption: &Adoption) -> anyhow::Result<String> {
        let folder = self.config_path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let keeps_sql = existing(&self.sql_path)?
            .is_some_and(|sql| !is_unedited(&sql) || (self.is_config_edited && !self.has_new_flags));
        let save = |path: &Path, keeps: bool, comment: &str, text: String| {
            if keeps {
                return Ok(format!("Kept {} as it is.", path.display()));
            }
            let signed = format!("{comment} {SIGNATURE} {}\n{text}", checksum(&text));
            fs::write(path, signed).with_context(|| format!("cannot write {}", path.display()))?;
            anyhow::Ok(format!("Wrote {}", path.display()))
        };
        let config = save(&self.config_path, self.is_config_edited, "#", self.config_text(adoption)?)?;
        Ok(format!("\n{config}\n{}", save(&self.sql_path, keeps_sql, "--", self.sql_text(adoption)?)?))
    }

    fn flags_comment(&self) -> anyhow::Result<String> {
        Ok(format!("{FLAGS}{}", serde_json::to_string(&self.flags)?))
    }

    fn sql_text(&self, adoption: &Adoption) -> anyhow::Result<String> {
        let guess = match self.flags.pending {
            Some(_) => "",
            None => "-- Which rows are unsent is a GUESS. Check the condition in the UPDATE before you run this.\n",
        };
        let undo: String =
            adoption.undo().lines().map(|line| format!("--   {}\n", line.trim_end_matches(';'))).collect();
        Ok(format!(
            "-- {}\n-- Stop the table's old sender first. If this is interrupted, `outbox-relay adopt --apply` finishes it.\n\
             {guess}-- To undo it:\n{undo}\n{}",
            self.flags_comment()?,
            adoption.migration()
        ))
    }

    fn config_text(&self, adoption: &Adoption) -> anyhow::Result<String> {
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let mapping = &adoption.mapping;
        let on_sent = match &mapping.on_sent {
            Some(on_sent) => format!("on_sent = {}", quoted(&on_sent.to_string())),
            None => r#"# on_sent = "delete""#.to_owned(),
        };
        let columns = adoption.columns();
        let mut columns: String = columns.by_key().map(|(key, name)| format!("{key} = {}\n", quoted(name))).collect();
        if let Some((name, true)) = &mapping.deliver_at {
            columns += "# To send no row before its time, check database.time_zone, and then turn this on.\n";
            columns += &format!("# deliver_at = {}\n", escape(&quoted(name)));
        }
        let headers = mapping
            .headers
            .as_ref()
            .map(|name| format!("# If `{}` is a JSON object of texts, select it too, as `headers`.\n", escape(name)));
        Ok(format!(
            include_str!("config.toml"),
            flags = self.flags_comment()?,
            time_zone = quoted(adoption.server_zone.name()),
            table = quoted(&self.table),
            on_sent = on_sent,
            columns = columns,
            compact_json = if adoption.compacts_json() { COMPACT_JSON } else { "" },
            headers = headers.unwrap_or_default(),
            load = quoted(&adoption.load_query()),
        ))
    }
}

fn existing(path: &Path) -> anyhow::Result<Option<String>> {
    path.exists().then(|| read_text(path)).transpose()
}

/// A checkout may have changed the line ends.
fn checksum(text: &str) -> String {
    hex::encode(&digest(&SHA256, text.replace("\r\n", "\n").as_bytes()).as_ref()[..4])
}

fn is_unedited(file: &str) -> bool {
    file.split_once('\n')
        .is_some_and(|(first, text)| first.trim_end().ends_with(&format!("{SIGNATURE} {}", checksum(text))))
}

fn flags_in(file: &str) -> Option<Flags> {
    serde_json::from_str(file.lines().nth(1)?.split_once(FLAGS)?.1).ok()
}

/// The first flag that asks for something else than an edited configuration has.
fn first_conflict(given: &Flags, in_file: &Flags, load: &str) -> Option<&'static str> {
    let differs = |flag: &Option<String>, value: &Option<String>| {
        flag.as_ref().zip(value.as_ref()).is_some_and(|(flag, value)| !flag.trim().eq_ignore_ascii_case(value))
    };
    let is_not_loaded = |flag: &Option<String>| {
        flag.as_ref()
            .is_some_and(|name| !name.eq_ignore_ascii_case(NONE) && !load.to_lowercase().contains(&name.to_lowercase()))
    };
    let conflicts = [
        ("--on-sent", differs(&given.on_sent, &in_file.on_sent)),
        ("--key", differs(&given.key, &in_file.key)),
        ("--payload", is_not_loaded(&given.payload)),
        ("--kind", is_not_loaded(&given.kind)),
    ];
    conflicts.into_iter().find_map(|(flag, is_conflict)| is_conflict.then_some(flag))
}
