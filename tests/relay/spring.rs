//! The rental guide's writer, in examples/spring-writer, under Spring Boot.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use testkit::{Database, Process, RentalDb, Status, scratch_dir, seoul_now};

use crate::support::stack;

fn example(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/spring-writer").join(file)
}

/// Runs the example for one rental. An error holds what it printed.
async fn rent(db: &RentalDb, member: u64, item: u64) -> Result<(), String> {
    let jar = example("target/spring-writer.jar");
    assert!(jar.exists(), "run `mvn package` in examples/spring-writer first");
    let mut java = Command::new("java");
    // Not Seoul's zone, which the writer must use all the same.
    java.args(["-Duser.timezone=America/New_York", "-XX:TieredStopAtLevel=1", "-jar"])
        .arg(jar)
        .args([&member.to_string(), &item.to_string(), "14:30"])
        .env("SPRING_DATASOURCE_URL", format!("jdbc:mysql://{}/{}", db.server().address(), db.name()))
        .env("SPRING_DATASOURCE_USERNAME", writer_account(db))
        .env("SPRING_DATASOURCE_PASSWORD", Database::PASSWORD);
    let folder = scratch_dir();
    let log = folder.path().join("writer.log");
    let exit = Process::spawn_logging(&mut java, &log).unwrap().wait_for_exit().await;
    if exit.success() { Ok(()) } else { Err(fs::read_to_string(log).unwrap()) }
}

/// Not the relay's account, so that the relay has only the guide's grants.
fn writer_account(db: &RentalDb) -> String {
    format!("{}_writer", db.name())
}

#[tokio::test]
#[ignore = "needs Java and the built example; see .ci/run"]
async fn a_commit_is_pushed_and_a_rollback_is_not() {
    let stack = stack().await;
    let db = &stack.db;
    let (account, password) = (writer_account(db), Database::PASSWORD);
    db.execute(&fs::read_to_string(example("schema.sql")).unwrap()).await;
    db.execute(&format!(
        "CREATE USER {account} IDENTIFIED BY '{password}';
         GRANT SELECT, INSERT, UPDATE ON * TO {account};
         INSERT INTO item (item_id, name, stock) VALUES (1, '충전기', 0), (2, '우산, 파랑', 1);
         INSERT INTO member (member_id, name, student_id, role, fcm_token, created_at, updated_at) VALUES
             (1, 'Kim,Mina', '20260001', 'USER', 'member', NOW(), NOW()),
             (2, 'admin', '2', 'ADMIN', 'admin', NOW(), NOW()),
             (3, 'admin with no token', '3', 'ADMIN', NULL, NOW(), NOW())"
    ))
    .await;
    let _relay = stack.relay().unset("poller.head_start").start().await;
    let started = seoul_now();

    // JPA writes the stock last, so MySQL refuses it after the outbox rows were inserted.
    let refusal = rent(db, 1, 1).await.expect_err("an item that is out of stock was rented");
    assert!(refusal.contains("item_in_stock"), "{refusal}");
    rent(db, 1, 2).await.unwrap_or_else(|log| panic!("{log}"));
    db.wait_until_none_pending().await;

    let rows = db.rows().await;
    let outcomes: Vec<_> = rows.iter().map(|row| (row.id, row.receiver_id, row.status)).collect();
    assert_eq!(outcomes, [(3, 1, Status::Sent), (4, 2, Status::Sent)], "the rollback used up ids 1 and 2");
    for row in &rows {
        assert!((started..seoul_now()).contains(&row.created_at), "not Seoul's time: {row:?}");
        assert!(row.updated_at < row.created_at + Duration::from_secs(60), "it waited like a handler's row: {row:?}");
    }
    let mut pushes = stack.fcm.requests();
    pushes.sort_by_key(|push| push.id);
    let pushes: Vec<_> = pushes.iter().map(|push| (push.token.as_str(), push.data["body"].as_str())).collect();
    assert_eq!(
        pushes,
        [
            ("member", "우산, 파랑 대여 신청을 받았어요. 승인되면 알려 드릴게요."),
            ("admin", "Kim Mina(20260001) 님이 14:30에 우산, 파랑 대여를 신청했어요."),
        ]
    );
    assert_eq!(db.query::<u64>("SELECT item_id FROM rental").await, [2]);
    assert_eq!(db.query::<Option<u64>>("SELECT member_id FROM notifications ORDER BY 1").await, [None, Some(1)]);
    db.execute(&format!("DROP USER {account}")).await;
}

#[test]
fn the_guide_quotes_the_examples_source() {
    let guide = include_str!("../../docs/rental-guide.md");
    let quotes: Vec<_> = guide.split("```kotlin\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();

    // All that follows the imports.
    let sources = ["Notifier.kt", "RentalService.kt"].map(|file| {
        let source = fs::read_to_string(example("src/main/kotlin/rental").join(file)).unwrap();
        let last_import = source.rfind("\nimport ").unwrap();
        source[last_import..].split_once("\n\n").unwrap().1.to_owned()
    });

    assert_eq!(quotes, sources);
}
