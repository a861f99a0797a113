//! A bad setting, template, key or table stops the start with one message, and touches no row.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use testkit::{Database, Push, RelayCommand, RentalDb, Stack, Status, Wait, rental_config, scratch_dir};

use crate::support::stack;

/// A stack with one row that a relay would send if it started, and a folder for files.
struct Site {
    stack: Stack,
    folder: TempDir,
}

impl Site {
    async fn new() -> Self {
        let stack = stack().await;
        stack.db.push(stack.db.add_member("token").await).await;
        let site = Self { stack, folder: scratch_dir() };
        site.file("rental-templates.toml", shipped("rental-templates.toml"));
        site
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    fn with_file(&self, key: &str, name: &str, content: impl AsRef<[u8]>) -> RelayCommand {
        let file = self.file(name, content);
        self.stack.relay().set(key, file.display())
    }

    /// Asserts that `relay` exits with one message, which has all of `words` and no secret.
    async fn refuses(&self, relay: RelayCommand, words: &[&str]) {
        let everything = "CHECKSUM TABLE notification_push_outbox";
        let before: (String, Option<u64>) = self.stack.db.value(everything).await;
        let relay = relay.spawn(&["run"]);
        let exit = || {
            assert!(!relay.logs().contains("INFO ready"), "started: {words:?}");
            relay.exit_status()
        };
        let status = Wait::default().until("the relay exits", exit).await;

        let logs = relay.logs();
        let lines: Vec<_> = logs.lines().filter(|line| !line.contains(" INFO ")).collect();
        assert_eq!(status.code(), Some(1), "{logs}");
        assert!(lines[0].starts_with("error: "), "{logs}");
        assert!(lines[1..].iter().all(|line| line.contains("no usable index")), "{logs}");
        for word in words {
            assert!(lines[0].contains(word), "{word:?} is not in: {logs}");
        }
        let key = self.stack.fcm.key();
        let key_line = key["private_key"].as_str().unwrap().lines().nth(3).unwrap();
        // A path loses its doubled slashes, so look for the key piece by piece.
        let key_part = key_line.split('/').max_by_key(|part| part.len()).unwrap();
        for secret in [Database::PASSWORD, key_part] {
            assert!(!logs.contains(secret), "a secret is in: {logs}");
        }
        assert_eq!(before, self.stack.db.value(everything).await);
        assert_eq!(self.stack.fcm.request_count(), 0);
    }
}

fn shipped(name: &str) -> String {
    fs::read_to_string(rental_config().with_file_name(name)).unwrap()
}

#[tokio::test]
async fn a_bad_configuration_file_is_named_with_the_key_and_the_fix() {
    let site = Site::new().await;
    let url = site.stack.db.url();
    let unquoted_url = format!("[database]\nurl = {url}");
    #[rustfmt::skip]
    let cases: [(&str, &str, &[&str]); 8] = [
        ("interval =", "intervall =", &["line", "intervall", "expected", "`interval`"]),
        ("[binlog]", "[binlogs]", &["binlogs", "`binlog`"]),
        ("[database]", &unquoted_url, &["line", "url", "not valid TOML"]),
        ("time_zone = \"Asia/Seoul\"", "", &["database", "time_zone"]),
        ("\"Asia/Seoul\"", "\"KST\"", &["database.time_zone", "IANA"]),
        ("ttl = \"10m\"", "ttl = 600", &["retry.ttl", "\"5m\""]),
        ("lease = \"45s\"", "lease = \"15s\"", &["dispatch.lease", "must exceed dispatch.timeout"]),
        ("\"2m\"", "\"2M\"", &["retry.backoff[1]", "not a duration"]),
    ];
    for (good, bad, words) in cases {
        let file = site.file("bad.toml", shipped("rental.toml").replacen(good, bad, 1));
        let words = [words, &["bad.toml"]].concat();
        site.refuses(site.stack.relay().config(file), &words).await;
    }

    let missing = site.stack.relay().config("missing.toml");
    site.refuses(missing, &["cannot read missing.toml"]).await;
    let utf16 = site.stack.relay().config(site.file("wide.toml", b"\xff\xfe[\0"));
    site.refuses(utf16, &["wide.toml", "save it as UTF-8"]).await;
}

#[tokio::test]
async fn a_bad_setting_is_named_with_the_fix() {
    let site = Site::new().await;
    let url = site.stack.db.url();
    let taken_port = site.stack.fcm.address().to_string();
    let load =
        |columns| format!("SELECT {columns} FROM notification_push_outbox WHERE notification_push_outbox_id IN (:ids)");
    #[rustfmt::skip]
    let cases: [(&str, &str, &[&str]); 17] = [
        ("retry.bakoff", "[]", &["OUTBOX_RELAY_RETRY__BAKOFF", "`backoff`"]),
        ("retry.backoff", "30s", &["OUTBOX_RELAY_RETRY__BACKOFF", "retry.backoff"]),
        ("poller.interval", "0", &["poller.interval", "longer than 0"]),
        ("log.format", "xml", &["log.format", "`json`"]),
        ("http.listen", &taken_port, &[&taken_port, "change http.listen"]),
        ("fcm.endpoint", "127.0.0.1", &["fcm.endpoint", "https://"]),
        ("database.url", &format!("jdbc:{url}"), &["database.url", "mysql://user:password@"]),
        ("database.url", &url.replace('@', "/#@"), &["database.url", "percent-encode"]),
        ("database.url", &url.replace('@', "x@"), &["database.url", "Access denied"]),
        ("database.url", &format!("{url}_other"), &["database.url", "_other"]),
        ("database.url", &format!("{url}?useSSL=true"), &["database.url", "useSSL", "ssl-mode"]),
        ("outbox.table", "pushes", &["`pushes`", "outbox.table"]),
        ("outbox.columns.status", "state", &["`state`", "outbox.columns.status", "delivery_status"]),
        ("message.load", "SELECT 1 AS id", &["message.load", "IN (:ids)"]),
        ("message.load", &load("nothing AS id"), &["message.load", "'nothing'"]),
        ("message.load", &load("receiver_id"), &["message.load", "AS id"]),
        ("fcm.clear_token", "UPDATE member SET fcm_token = NULL", &["fcm.clear_token", ":token"]),
    ];
    for (key, value, words) in cases {
        site.refuses(site.stack.relay().set(key, value), words).await;
    }

    for (key, variable) in
        [("database.url", "OUTBOX_RELAY_DATABASE__URL"), ("fcm.credentials_file", "GOOGLE_APPLICATION_CREDENTIALS")]
    {
        let relay = site.stack.relay().unset(key);
        site.refuses(relay, &[key, variable]).await;
    }
}

#[tokio::test]
async fn a_bad_ca_file_is_blamed_on_its_own_key() {
    let site = Site::new().await;
    let relay = site.with_file("fcm.ca_file", "ca.pem", "no certificate");
    site.refuses(relay, &["fcm.ca_file", "ca.pem", "PEM"]).await;
}

#[tokio::test]
async fn a_secret_that_is_put_where_a_path_or_a_section_belongs_is_not_echoed() {
    let site = Site::new().await;
    let (relay, url) = (site.stack.relay(), site.stack.db.url());
    let key = site.stack.fcm.key().to_string();

    let in_place_of_a_path = relay.clone().set("fcm.credentials_file", &key);
    site.refuses(in_place_of_a_path, &["fcm.credentials_file"]).await;
    let from_google = relay.clone().unset("fcm.credentials_file");
    let from_google = from_google.env("GOOGLE_APPLICATION_CREDENTIALS", &key);
    site.refuses(from_google, &["credentials"]).await;
    let relay = relay.unset("database.url");
    let url_as_file = relay.clone().set("database.url_file", &url);
    site.refuses(url_as_file, &["database.url_file"]).await;
    let unquoted = site.file("bare.toml", "[acks]\nsecrets = [\nwhsec_c2VjcmV0cw==,\n]");
    assert!(!relay.clone().config(unquoted).output(&["run"]).await.stderr.contains("c2VjcmV0cw"));
    let file = site.file("flat.toml", format!("database = {url:?}"));
    site.refuses(relay.config(file), &["flat.toml", "database"]).await;
}

async fn refuses_templates(cases: &[(&str, &[&str])]) {
    let site = Site::new().await;
    for (text, words) in cases {
        let templates = format!("[USER_RENTAL_APPROVED]\nvalues = ['item']\n{text}");
        let relay = site.with_file("message.templates", "texts.toml", templates);
        let words = [words, &["texts.toml"][..]].concat();
        site.refuses(relay, &words).await;
    }
}

#[tokio::test]
async fn a_template_that_cannot_be_read_is_named_with_its_file() {
    refuses_templates(&[
        ("body = 'open", &["line 3", "body", "not valid TOML"]),
        ("body =\u{a0}'pasted'", &["line 3", "body", "U+00A0"]),
        ("body = '{{ item'", &["USER_RENTAL_APPROVED.body", "syntax"]),
        ("body = '{{ itme }}'", &["USER_RENTAL_APPROVED", "`itme`", "item"]),
        ("badge = 1", &["USER_RENTAL_APPROVED.badge", "quotes"]),
    ])
    .await;
}

#[tokio::test]
async fn a_template_that_would_fail_every_row_of_its_type_is_refused() {
    refuses_templates(&[
        ("body = '{{ item | uper }}'", &["USER_RENTAL_APPROVED", "uper"]),
        ("outbox_id = 'mine'", &["USER_RENTAL_APPROVED", "outbox_id"]),
        ("from = 'the desk'", &["USER_RENTAL_APPROVED", "from"]),
    ])
    .await;
}

#[tokio::test]
async fn a_bad_key_file_is_named_with_what_it_lacks() {
    let site = Site::new().await;
    let key = site.stack.fcm.key();
    let (json, pem) = (key.to_string(), key["private_key"].as_str().unwrap());
    let with = |field: &str, value: &str| {
        let mut key = key.clone();
        key[field] = value.into();
        key.to_string()
    };
    let encoded_twice = serde_json::to_string(&json).unwrap();
    let cases = [
        (String::new(), "Firebase console"),
        (pem.to_owned(), "Firebase console"),
        (json[..json.len() / 2].to_owned(), "Firebase console"),
        (encoded_twice, "Firebase console"),
        (json.replace("client_email", "email"), "client_email"),
        (with("private_key", &pem[..600]), "private_key"),
        (with("project_id", "../other"), "project_id"),
        (with("token_uri", "nowhere"), "token_uri"),
    ];
    for (content, word) in cases {
        let relay = site.with_file("fcm.credentials_file", "key.json", content);
        site.refuses(relay, &["fcm.credentials_file", "key.json", word]).await;
    }
}

#[tokio::test]
async fn a_table_that_cannot_work_is_named_with_the_column_and_the_fix() {
    #[rustfmt::skip]
    let cases: [(&str, &[&str]); 7] = [
        ("DROP last_error", &["`last_error`", "outbox.columns.last_error"]),
        ("MODIFY last_error VARCHAR(10)", &["`last_error`", "50 characters"]),
        ("MODIFY retry_count VARCHAR(10)", &["`retry_count`", "integer"]),
        ("MODIFY next_retry_at VARCHAR(30)", &["`next_retry_at`", "DATETIME"]),
        ("MODIFY delivery_status ENUM('PENDING','SENT','FAILED')", &["`delivery_status`", "outbox.statuses.expired"]),
        ("DROP INDEX idx_push_outbox_delivery", &["ADD INDEX (`delivery_status`, `next_retry_at`)"]),
        ("DROP FOREIGN KEY fk_push_outbox_notification, DROP FOREIGN KEY fk_push_outbox_receiver; \
          ALTER TABLE notification_push_outbox ENGINE = MyISAM", &["ENGINE = InnoDB"]),
    ];
    for (change, words) in cases {
        let site = Site::new().await;
        let alter = format!("ALTER TABLE notification_push_outbox {change}");
        site.stack.db.execute(&alter).await;
        let words = [words, &["notification_push_outbox"]].concat();
        site.refuses(site.stack.relay(), &words).await;
    }
}

#[tokio::test]
async fn a_missing_grant_is_named() {
    let site = Site::new().await;
    for (privilege, word) in [
        ("SELECT ON notification_push_outbox", "notification_push_outbox"),
        ("UPDATE ON notification_push_outbox", "notification_push_outbox"),
        ("SELECT ON notifications", "notifications"),
        ("SELECT (fcm_token) ON member", "fcm_token"),
        ("UPDATE (fcm_token) ON member", "fcm.clear_token"),
    ] {
        site.stack.db.revoke(privilege).await;
        site.refuses(site.stack.relay(), &[word, "grant"]).await;
        site.stack.db.grant(privilege).await;
    }
}

#[tokio::test]
async fn files_saved_with_a_byte_order_mark_and_crlf_work() {
    let site = Site::new().await;
    let save = |name, text: &str| site.file(name, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let texts = "[USER_RENTAL_APPROVED]\nvalues = ['item']\ntitle = '''a\nb'''\nbody = '''{{ item }}\nc'''\n";
    save("rental-templates.toml", texts);
    let key = save("key.json", &format!("{:#}\n", site.stack.fcm.key()));
    let url = save("url", &format!("{}\n", site.stack.db.url()));
    let relay = site.stack.relay().config(save("rental.toml", &shipped("rental.toml")));
    let relay = relay.unset("database.url").set("database.url_file", url.display());
    let relay = relay.unset("fcm.credentials_file");

    let relay = relay.env("GOOGLE_APPLICATION_CREDENTIALS", key.display());
    let _relay = relay.start().await;

    let data = site.stack.fcm.wait_for_request(1).await.data;
    assert_eq!((&*data["title"], &*data["body"]), ("a\nb", "우산 c"));
}

#[tokio::test]
async fn the_rental_migration_makes_the_table_that_the_monolith_has() {
    let definition =
        async |db: &RentalDb| -> (String, String) { db.value("SHOW CREATE TABLE notification_push_outbox").await };
    let migration = Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations/rental/0001_create.sql");
    let migration = fs::read_to_string(migration).unwrap();
    let stack = stack().await;
    let monoliths = definition(&stack.db).await;
    stack.db.execute("DROP TABLE notification_push_outbox").await;

    stack.db.execute(&migration).await;

    assert_eq!(definition(&stack.db).await, monoliths);
    let id = stack.db.commit(Push::to(stack.db.add_member("token").await)).await;
    stack.db.execute(&migration).await;
    let _relay = stack.relay().start().await;
    stack.db.wait_for_status(id, Status::Sent).await;
}
