use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts};
use testkit::{Database, Mysql, Push, RentalDb, Status};

#[tokio::test]
async fn a_push_is_written_as_the_monolith_writes_it() {
    let db = RentalDb::new().await;
    let members = db.add_members(3).await;

    let row = db.row(db.push(members[1]).await).await;
    let ids = db.bulk_insert(2500, |n| Push::to(members[n % 3])).await;

    assert_eq!((row.status, row.retry_count, row.receiver_id), (Status::Pending, 0, members[1]));
    assert_eq!(row.next_retry_at, row.created_at + Duration::from_secs(60));
    assert_eq!(db.token_of(members[1]).await.as_deref(), Some("token-2"));
    assert!(db.rows().await[1..].iter().map(|row| row.id).eq(ids));
}

#[tokio::test]
async fn the_relays_user_has_only_the_documented_grants() {
    let db = RentalDb::new().await;
    let mut conn = Conn::new(Opts::from_url(&db.url()).unwrap()).await.unwrap();

    conn.query_drop("SELECT member_id, fcm_token FROM member").await.unwrap();
    conn.query_drop("SHOW BINARY LOGS").await.unwrap();
    conn.query_drop("SELECT name FROM member").await.unwrap_err();
    conn.query_drop("DELETE FROM notifications").await.unwrap_err();
}

#[tokio::test]
async fn the_user_of_a_plain_database_can_create_tables() {
    let db = Database::new().await;
    let mut conn = Conn::new(Opts::from_url(&db.url()).unwrap()).await.unwrap();

    conn.query_drop("CREATE TABLE mine (id INT)").await.unwrap();

    assert_eq!(db.query::<String>("SHOW TABLES").await, ["mine"]);
}

#[tokio::test]
#[should_panic(expected = "missing")]
async fn an_error_in_a_later_statement_is_not_missed() {
    Database::new().await.execute("SELECT 1; DO 2; DROP TABLE missing").await;
}

#[tokio::test]
async fn a_dedicated_server_keeps_its_flags_and_commits_across_a_kill_and_a_restart() {
    let server = Mysql::dedicated().without_binlog().start().await;
    let db = RentalDb::on(&server).await;
    let member = db.add_member("kept").await;

    server.kill().await;
    server.restart().await;
    server.restart().await;

    assert_eq!(db.token_of(member).await.as_deref(), Some("kept"));
    assert!(!db.value::<bool>("SELECT @@log_bin").await);
}
