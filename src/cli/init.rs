//! `outbox-relay init`: writes a preset's files, and never overwrites one.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};

use super::output::{print, shell_word};

#[derive(Args)]
pub struct Options {
    /// The configuration to start from
    #[arg(long)]
    preset: Preset,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// FCM pushes from the rental service's tables
    Rental,
    /// FCM pushes from the relay's own table, retried for a day
    Transfer,
    /// Signed webhooks from the relay's own table
    Webhook,
    /// Kafka records from the relay's own table
    Kafka,
    /// RabbitMQ messages from the relay's own table
    Rabbitmq,
    /// Lines of JSON from the relay's own table, to try the relay with no account
    Stdout,
}

struct Files {
    config: &'static str,
    /// The name that the configuration gives it, and its text.
    templates: Option<(&'static str, &'static str)>,
    keys_to_set: &'static str,
    has_own_table: bool,
}

impl Preset {
    fn files(self) -> Files {
        match self {
            Self::Rental => Files {
                config: include_str!("../../config/rental.toml"),
                templates: Some(("rental-templates.toml", include_str!("../../config/rental-templates.toml"))),
                keys_to_set: "database.url and fcm.credentials_file",
                has_own_table: false,
            },
            Self::Transfer => Files {
                config: include_str!("../../config/transfer.toml"),
                templates: Some(("transfer-templates.toml", include_str!("../../config/transfer-templates.toml"))),
                keys_to_set: "database.url, fcm.credentials_file and your token table's name",
                has_own_table: true,
            },
            Self::Webhook => Files {
                config: include_str!("../../config/webhook.toml"),
                templates: None,
                keys_to_set: "database.url, webhooks.default.url and webhooks.default.secrets",
                has_own_table: true,
            },
            Self::Kafka => Files {
                config: include_str!("../../config/kafka.toml"),
                templates: None,
                keys_to_set: "database.url and kafka.default.brokers",
                has_own_table: true,
            },
            Self::Rabbitmq => Files {
                config: include_str!("../../config/rabbitmq.toml"),
                templates: None,
                keys_to_set: "database.url and amqp.default.url",
                has_own_table: true,
            },
            Self::Stdout => Files {
                config: include_str!("../../config/stdout.toml"),
                templates: None,
                keys_to_set: "database.url",
                has_own_table: true,
            },
        }
    }
}

pub fn run(options: &Options, config: &Path) -> anyhow::Result<()> {
    let preset = options.preset.files();
    let folder = config.parent().unwrap_or(Path::new(""));
    let mut files = vec![(config.to_owned(), preset.config)];
    files.extend(preset.templates.map(|(name, text)| (folder.join(name), text)));
    // All are checked first, so that a refusal leaves nothing behind.
    for (index, (path, _)) in files.iter().enumerate() {
        let is_taken = path.symlink_metadata().is_ok() || files[..index].iter().any(|(earlier, _)| earlier == path);
        ensure!(!is_taken, "{} exists, and init never overwrites; move it, or choose another --config", path.display());
    }

    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for (path, text) in &files {
        let written = fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        print(&format!("Wrote {}", path.display()))?;
    }
    print(&format!("\nNext, set {} in {}. Then:", preset.keys_to_set, config.display()))?;
    let commands = [("migrate", "creates the table"), ("doctor", "checks the set-up"), ("run", "delivers")];
    for (command, purpose) in &commands[usize::from(!preset.has_own_table)..] {
        print(&format!("  outbox-relay {command:7} --config {}   # {purpose}", shell_word(&config.to_string_lossy())))?;
    }
    Ok(())
}
