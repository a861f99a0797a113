//! The application goes on writing while its table is adopted.

use std::cell::Cell;

use mysql_async::prelude::Queryable;

use super::{APPLY, App, EVENTS};

#[tokio::test]
async fn no_row_is_missed_and_no_history_is_sent_though_writers_never_stop() {
    let app = App::with(EVENTS).await;
    for _ in 0..12 {
        app.db.execute("INSERT INTO events (body, status) SELECT 'old', 'DONE' FROM events").await;
    }
    let mut long_transaction = app.db.conn().await;
    long_transaction.query_drop("BEGIN; INSERT INTO events (body) VALUES ('slow')").await.unwrap();
    let (is_done, written) = (Cell::new(false), Cell::new(0));
    let write = async || {
        let mut conn = app.db.conn().await;
        while !is_done.get() {
            let number = written.replace(written.get() + 1);
            conn.query_drop(format!("INSERT INTO events VALUES (NULL, 'paid', {number}, 'NEW', NULL)")).await.unwrap();
        }
    };

    tokio::join!(write(), write(), async {
        let adopt = app.command().spawn(&[&["adopt", "events"], APPLY].concat());
        adopt.wait_for_log("waiting for the table's open transactions").await;
        long_transaction.query_drop("COMMIT").await.unwrap();
        assert!(adopt.wait_for_exit().await.success(), "{}", adopt.logs());
        is_done.set(true);
    });

    let wrong = "SELECT COUNT(*) FROM events WHERE (relay_status = 'PENDING') <> (status = 'NEW')";
    assert_eq!(app.db.value::<u64>(wrong).await, 0);
    let _relay = app.relay().start().await;
    app.wait_until_none("status = 'NEW'").await;
    let mut expected: Vec<_> =
        (0..written.get()).map(|n| n.to_string()).chain(["a", "b", "slow"].map(String::from)).collect();
    expected.sort();
    assert!(app.sorted_bodies() == expected, "{} of {} arrived", app.bodies().len(), expected.len());
}
