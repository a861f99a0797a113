//! Looks in the binlog for a writer that deletes each row in the transaction that inserts it.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use mysql_async::binlog::events::{EventData, RowsEventData};

use crate::store::{IdLayout, IdType, InsertedIds, Pool, Result, binlog::stream_request, table::schema::Column};

const LONGEST_SEARCH: Duration = Duration::from_secs(3);
const FIRST_EVENT: u64 = 4;

/// In the current binlog file.
pub(super) enum Evidence {
    None,
    /// The last transaction that wrote to the table did so.
    Latest,
    /// One did, and the search was cut short before the file's end.
    Earlier,
}

pub(super) async fn deletes_its_rows(pool: &Arc<Pool>, table: &str, id: &Column) -> Result<Evidence> {
    let Some(id_type) = IdType::of(id) else { return Ok(Evidence::None) };
    let layout = IdLayout { id_type, position: id.position, column_count: id.position + 1 };
    let mut session = pool.new_session().await?;
    let file = session.log_end().await?.file;
    session.execute("SET @mariadb_slave_capability = 4").await?;
    let mut stream = session.into_binlog(stream_request(&file, FIRST_EVENT).with_non_blocking()).await?;

    let (mut inserted, mut has_deleted) = (InsertedIds::default(), false);
    let search = async {
        while let Some(event) = stream.next().await {
            match event?.read_data() {
                Ok(Some(EventData::XidEvent(_))) => inserted = InsertedIds::default(),
                Ok(Some(EventData::RowsEvent(rows))) => {
                    let map = stream.get_tme(rows.table_id()).filter(|map| {
                        map.table_name().eq_ignore_ascii_case(table)
                            && map.database_name().eq_ignore_ascii_case(pool.address.database())
                    });
                    let ids = || map.and_then(|map| layout.values(&rows, map));
                    match rows {
                        RowsEventData::WriteRowsEvent(_) | RowsEventData::WriteRowsEventV1(_) if map.is_some() => {
                            inserted.add(ids().unwrap_or_default());
                            has_deleted = false;
                        }
                        RowsEventData::DeleteRowsEvent(_) | RowsEventData::DeleteRowsEventV1(_)
                            if !inserted.is_empty() =>
                        {
                            has_deleted |= inserted.remove(&ids().unwrap_or_default()) > 0 && inserted.is_empty();
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
            tokio::task::consume_budget().await;
        }
        Ok::<_, mysql_async::Error>(())
    };
    let is_complete = tokio::time::timeout(LONGEST_SEARCH, search).await.ok().transpose()?.is_some();
    Ok(match (has_deleted, is_complete) {
        (false, _) => Evidence::None,
        (true, true) => Evidence::Latest,
        (true, false) => Evidence::Earlier,
    })
}
