//! The ways in which applications name their columns and mark their rows.

use futures_util::future::join_all;

use super::App;

struct Shape {
    columns: &'static str,
    /// With no column list. `?` is the payload.
    values: &'static str,
    /// What the old sender did with a row.
    sent: &'static str,
    pending: &'static str,
    on_sent: &'static str,
    kind: Option<&'static str>,
}

#[rustfmt::skip]
const SHAPES: [Shape; 9] = [
    Shape {
        columns: "id BIGINT AUTO_INCREMENT PRIMARY KEY, aggregate_id INT, type VARCHAR(20), payload TEXT, status VARCHAR(9), \
                  retry_count INT, last_error TEXT, updated_at DATETIME ON UPDATE CURRENT_TIMESTAMP",
        values: "NULL, 7, 'paid', ?, 'WAITING', 0, NULL, NULL", sent: "status = 'RELAYED'",
        pending: "status = 'WAITING'", on_sent: "", kind: Some("paid"),
    },
    Shape {
        columns: "id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY, message VARCHAR(900) CHARSET latin1, \
                  state ENUM('Ready', 'Published', 'Broken'), sent_at TIMESTAMP(3) NULL",
        values: "NULL, ?, 'Ready', NULL", sent: "state = 'Published', sent_at = NOW()",
        pending: "state = 'Ready'", on_sent: "state = 'Published', sent_at = NOW(3)", kind: None,
    },
    Shape {
        columns: "id CHAR(32) PRIMARY KEY, body LONGBLOB, status SMALLINT NOT NULL, headers TEXT",
        values: "LEFT(SHA2(RAND(), 256), 32), ?, 1, 'no JSON'", sent: "status = 2",
        pending: "status = 1", on_sent: "status = 2", kind: None,
    },
    Shape {
        columns: "uid VARCHAR(191) PRIMARY KEY, aggregateId VARCHAR(191), eventType VARCHAR(191), payload TEXT, published BOOLEAN NOT NULL",
        values: "UUID(), 'k', 'paid', ?, FALSE", sent: "published = TRUE",
        pending: "published = FALSE", on_sent: "published = TRUE", kind: Some("paid"),
    },
    Shape {
        columns: "id BIGINT PRIMARY KEY, content MEDIUMTEXT, processed BIT NULL",
        values: "UUID_SHORT() % 1000000000000, ?, NULL", sent: "processed = 1",
        pending: "processed IS NOT TRUE", on_sent: "processed = TRUE", kind: None,
    },
    Shape {
        columns: "ID VARCHAR(36) PRIMARY KEY, EVENT_TYPE VARCHAR(512), SERIALIZED_EVENT VARCHAR(4000), COMPLETION_DATE TIMESTAMP(6) NULL, \
                  STATUS VARCHAR(20)",
        values: "UUID(), 'a.Paid', ?, NULL, 'PUBLISHED'", sent: "COMPLETION_DATE = NOW(), STATUS = 'DONE'",
        pending: "COMPLETION_DATE IS NULL", on_sent: "STATUS = 'DONE', COMPLETION_DATE = NOW(6)", kind: Some("a.Paid"),
    },
    Shape {
        columns: "id BINARY(16) PRIMARY KEY, aggregateid VARCHAR(255), `type` VARCHAR(255), `timestamp` DATETIME(6), payload VARCHAR(8000)",
        values: "UNHEX(LEFT(SHA2(RAND(), 256), 32)), 'k', 'paid', NOW(), ?", sent: "",
        pending: "TRUE", on_sent: "delete", kind: Some("paid"),
    },
    Shape {
        columns: "`the ``id` SERIAL PRIMARY KEY, `raw payload \"1\"` TEXT, available_at DATETIME, FULLTEXT (`raw payload \"1\"`)",
        values: "NULL, ?, NOW() + INTERVAL 9 HOUR", sent: "",
        pending: "TRUE", on_sent: "delete", kind: None,
    },
    Shape {
        columns: "id BIGINT AUTO_INCREMENT PRIMARY KEY, data TEXT, done BOOL NOT NULL, wide VARCHAR(16000)) PARTITION BY HASH (id",
        values: "NULL, ?, 0, ''", sent: "done = 1",
        pending: "done = FALSE", on_sent: "done = TRUE", kind: None,
    },
];

async fn adopt_and_deliver(shape: &Shape) {
    let app = App::with(&format!("CREATE TABLE events ({})", shape.columns)).await;
    let insert = async |payload: &str| {
        let values = shape.values.replace('?', &format!("'{payload}'"));
        app.db.execute(&format!("INSERT INTO events VALUES ({values})")).await;
    };
    if !shape.sent.is_empty() {
        insert("history").await;
        app.db.execute(&format!("UPDATE events SET {}", shape.sent)).await;
    }
    insert("backlog").await;
    let select_all = async || app.db.query::<mysql_async::Row>("SELECT * FROM events").await;
    let (rows, definition) = (format!("{:?}", select_all().await), app.definition().await);

    let shown = app.adopt(&[]).await.expect_success().stdout;
    let line = |flag: &str| shown.lines().find(|line| line.starts_with(flag)).unwrap().to_owned();
    assert!(line("--pending").contains(shape.pending) && line("--pending").contains("guessed  1 unsent"), "{shown}");
    let on_sent = if shape.on_sent.is_empty() { "none" } else { shape.on_sent };
    assert!(line("--on-sent").contains(&format!("  {on_sent}  ")), "{shown}");
    assert_eq!(app.definition().await, definition);

    let applied = app.adopt(&["--apply", "--pending", shape.pending]).await.expect_success().stdout;
    assert_eq!(format!("{:?}", select_all().await), rows);
    insert("before the start").await;
    let relay = app.relay().set("poller.interval", "10m").start().await;
    app.wait_until_all_are_sent().await;
    insert("new").await;
    app.wait_until_all_are_sent().await;

    assert_eq!(app.sorted_bodies(), ["backlog", "before the start", "new"], "{}", shape.columns);
    assert!(app.hook.requests().iter().all(|request| request.header("outbox-kind") == shape.kind));
    let unsent: u64 = app.db.value(&format!("SELECT COUNT(*) FROM events WHERE {}", shape.pending)).await;
    assert_eq!(unsent, if shape.on_sent.is_empty() { 3 } else { 0 }, "{}", shape.columns);
    let doctor = app.relay().output(&["doctor"]).await;
    assert_eq!(doctor.code, Some(0), "{}", doctor.stdout);
    relay.terminate().await;

    app.db.execute(applied.split_once("stop the relay and run:").unwrap().1).await;
    assert_eq!(app.definition().await, definition);
}

#[tokio::test]
async fn each_shape_of_table_is_guessed_adopted_delivered_from_and_restored() {
    for shapes in SHAPES.chunks(3) {
        join_all(shapes.iter().map(adopt_and_deliver)).await;
    }
}

#[tokio::test]
async fn a_table_with_no_payload_sends_whole_rows_and_flags_replace_the_guesses() {
    let table = "CREATE TABLE events (id SERIAL PRIMARY KEY, type CHAR(4), subject CHAR(4), model_id INT, u BINARY(1));
                 INSERT INTO events VALUES (1, 'paid', 'cart', 17, x'FF')";
    for (flags, body, kind) in [
        (&[][..], r#"{"id":1,"model_id":17,"subject":"cart","type":"paid","u":"FF"}"#, "paid"),
        (&["--payload", "MODEL_ID", "--kind", "subject"], "17", "cart"),
    ] {
        let app = App::with(table).await;
        app.adopt(&[&["--apply", "--pending", "TRUE"], flags].concat()).await.expect_success();
        let _relay = app.relay().start().await;

        let request = &app.hook.wait_for_requests(1).await[0];
        assert_eq!((request.json().to_string().as_str(), request.header("outbox-kind")), (body, Some(kind)));
    }
}

#[tokio::test]
async fn a_row_waits_for_its_time_if_that_is_a_timestamp() {
    let app = App::with("CREATE TABLE events (id SERIAL PRIMARY KEY, payload TEXT, available_at TIMESTAMP NULL)").await;
    app.adopt(&["--apply"]).await.expect_success();
    let _relay = app.relay().start().await;

    app.db.execute("INSERT INTO events VALUES (1, 'later', NOW() + INTERVAL 1 DAY), (2, 'now', NULL)").await;

    app.wait_until_none("id = 2 OR IFNULL(relay_next_retry_at <> available_at, TRUE)").await;
    assert_eq!(app.bodies(), ["now"]);
}
