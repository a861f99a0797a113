//! The configuration and the SQL that `adopt` writes, and running it again.

use std::fs;

use mysql_async::prelude::Queryable;

use super::{APPLY, App, EVENTS};
use crate::outbox::refusal;

#[tokio::test]
async fn a_guess_about_unsent_rows_is_shown_with_its_counts_and_never_applied() {
    let app = App::with(EVENTS).await;
    let definition = app.definition().await;

    let output = app.adopt(&["--apply"]).await;

    assert_eq!((output.code, app.definition().await), (Some(4), definition));
    for text in
        ["DONE (2), NEW (2), DEAD (1)", "2 unsent, and 3 never", "old sender first", r#"--pending "status = 'NEW'""#]
    {
        assert!(output.stdout.contains(text), "{text}: {}", output.stdout);
    }
    assert!(app.sql_text().contains("GUESS"));
    let config: toml::Table = app.config_text().parse().unwrap();
    assert_eq!(config.keys().collect::<Vec<_>>(), ["database", "message", "outbox"]);
    assert!(!app.config_text().contains(testkit::Database::PASSWORD));
    assert!(refusal(&app.command()).await.contains("no destination is configured"));
}

#[tokio::test]
async fn the_sql_file_does_what_apply_does() {
    let (by_file, by_apply) = (App::with(EVENTS).await, App::with(EVENTS).await);
    by_apply.adopt(APPLY).await.expect_success();
    by_file.adopt(&APPLY[1..]).await.expect_success();

    // As a migration tool runs it.
    let mut conn = by_file.db.conn().await;
    conn.query_drop(format!("SET autocommit = 0; {} COMMIT", by_file.sql_text())).await.unwrap();

    assert_eq!(by_file.definition().await, by_apply.definition().await);
    assert_eq!(by_file.sql_text(), by_apply.sql_text());
    let _relay = by_file.relay().start().await;
    by_file.wait_until_none("status = 'NEW'").await;
    assert_eq!(by_file.sorted_bodies(), ["a", "b"]);
}

#[tokio::test]
async fn apply_finishes_a_migration_that_stopped_after_any_statement() {
    for done in 2..=6 {
        let app = App::with(EVENTS).await;
        app.adopt(&APPLY[1..]).await.expect_success();
        let statements: Vec<_> = app.sql_text().split_inclusive(";\n").take(done).map(String::from).collect();
        app.db.conn().await.query_drop(statements.concat()).await.unwrap();
        app.db.execute("INSERT INTO events (body) VALUES ('meanwhile')").await;
        assert!(refusal(&app.relay()).await.contains("no usable index"));

        app.adopt(&["--apply"]).await.expect_success();

        let _relay = app.relay().start().await;
        app.wait_until_none("status = 'NEW'").await;
        assert_eq!(app.sorted_bodies(), ["a", "b", "meanwhile"], "after {done}");
    }
}

#[tokio::test]
async fn a_second_run_sends_nothing_again_even_where_no_row_is_marked() {
    let app = App::with(EVENTS).await;
    let flags = [APPLY, &["--on-sent", "none"]].concat();
    app.adopt(&flags).await.expect_success();
    let (config, relay) = (app.config_text(), app.relay().start().await);
    app.wait_until_all_are_sent().await;
    relay.terminate().await;

    for flags in [&flags[..], &["--apply"]] {
        assert!(app.adopt(flags).await.expect_success().stdout.contains("Marked as unsent: 0 rows"));
        assert_eq!(app.config_text(), config);
    }
}

#[tokio::test]
async fn a_file_that_was_edited_or_is_anothers_is_never_overwritten() {
    let app = App::with(EVENTS).await;
    app.adopt(&[]).await.expect_success();
    // A checkout on Windows is no edit.
    fs::write(&app.config, app.config_text().replace('\n', "\r\n")).unwrap();
    app.adopt(&["--on-sent", "status = 'GONE'"]).await.expect_success();
    let edited = app.config_text() + "[stdout]\n";
    assert!(edited.contains("on_sent = \"status = 'GONE'\""), "{edited}");
    fs::write(&app.config, &edited).unwrap();

    assert!(app.adopt(APPLY).await.expect_success().stdout.contains("Kept"));
    let refused = app.adopt(&["--on-sent", "delete"]).await;
    assert!(refused.code == Some(1) && refused.stderr.contains("--on-sent differs"), "{refused:?}");
    assert_eq!(app.config_text(), edited);

    let anothers = "[database]\ntime_zone = 'UTC'\n[stdout]\n";
    fs::write(&app.config, anothers).unwrap();
    assert!(app.adopt(&[]).await.stderr.contains("is not the configuration of `events`"));
    assert_eq!(app.config_text(), anothers);
}

#[tokio::test]
async fn a_corrected_condition_holds_and_one_that_comes_too_late_is_reported() {
    let app = App::with(EVENTS).await;
    app.adopt(&["--pending", "TRUE"]).await.expect_success();
    fs::write(&app.config, app.config_text() + "[stdout]\n").unwrap();
    app.adopt(&["--pending", "status <> 'DONE'"]).await.expect_success();
    assert!(app.adopt(&["--apply"]).await.expect_success().stdout.contains("Marked as unsent: 3 rows"));

    let said = app.adopt(APPLY).await.expect_success().stdout;
    assert!(said.contains("will also send 1 that"), "{said}");
    app.db.execute(said.lines().find_map(|line| line.strip_prefix("If they must not go, run: ")).unwrap()).await;
    app.db.execute("UPDATE events SET status = 'NEW' WHERE id = 1").await;
    app.adopt(&["--apply"]).await.expect_success();

    assert_eq!(
        app.db.query::<String>("SELECT body FROM events WHERE relay_status = 'PENDING' ORDER BY 1").await,
        ["a", "b"]
    );
}
