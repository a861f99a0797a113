//! Runs the relay and Debezium's outbox router on the same rows, and compares their records.
//!
//! As in a move from one to the other, the table is adopted while Debezium reads it.

use anyhow::{Result, ensure};
use mysql_async::prelude::Queryable;
use testkit::{Database, Kafka, Mysql, Record, eventually_some, scratch_dir};

use crate::{kafka::ADOPT, lab::Lab, peer::Installation, stage::router_table};

/// The id's type and a new value of it, and the payload's type.
const TABLES: [(&str, &str, &str); 3] = [
    ("CHAR(36)", "UUID()", "JSON"),
    ("BINARY(16)", "UUID_TO_BIN(UUID())", "VARCHAR(8000)"),
    ("BIGINT AUTO_INCREMENT", "NULL", "TEXT"),
];
const PAYLOADS: [Option<&str>; 5] = [
    Some(r#"{"orderId": 17, "lines": [{"n": 1, "price": 2.5}, {"n": -9007199254740993}], "paid": true, "note": null}"#),
    Some(r#"{"text": "a, \"b\": c \\ \n\t 한글 🎉 /", "": {}, "zz": []}"#),
    Some("[1, 2]"),
    Some("{}"),
    None,
];

pub async fn run(lab: &Lab) -> Result<()> {
    let (peer, server) = (Installation::prepare()?, lab.server(Mysql::dedicated()).await?);
    let kafka = Kafka::start(1).await;
    for (id_type, new_id, payload_type) in TABLES {
        let (db, folder) = (Database::on(&server).await, scratch_dir());
        let topic = format!("outbox.event.{}", db.name());
        kafka.create_topic(&topic, 5, &[]).await;
        db.execute(&router_table(id_type, payload_type)).await;
        let _debezium = peer.start_for_kafka(&db, &kafka, false).await?;
        let command = lab.relay_to_kafka(&kafka, &folder.path().join("relay.toml")).database(&db);
        command.output(&ADOPT).await.expect_success();
        let _relay = command.start().await;

        let insert = format!("INSERT INTO outbox VALUES ({new_id}, DATABASE(), ?, 'OrderCreated', ?)");
        let rows = ["17", "키", "order/18"].into_iter().flat_map(|key| PAYLOADS.map(|payload| (key, payload)));
        let count = rows.clone().count();
        db.conn().await.exec_batch(insert, rows).await?;

        let all = async || Some(kafka.records(&topic)).filter(|records| records.len() >= 2 * count);
        let mut records = eventually_some("both have sent every row", all).await;
        // Stable, so each key's stay in their order.
        records.sort_by_key(|record| record.key.clone());
        let (relays, routers): (Vec<_>, Vec<_>) =
            records.iter().partition(|record| record.header("outbox-kind").is_some());
        ensure!(relays.len() == count, "the relay sent {} of {count} rows", relays.len());
        for (relays, routers) in relays.into_iter().zip(routers) {
            let seen =
                |it: &Record| (it.partition, it.key.clone(), it.header("id").map(String::from), it.value.clone());
            ensure!(seen(relays) == seen(routers), "the relay sent {relays:?}, and the router {routers:?}");
        }
        println!(
            "id {id_type}, payload {payload_type}: {count} records have the same topic, partition, key, id, value and order"
        );
    }
    Ok(())
}
