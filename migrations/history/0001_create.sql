-- One row for each failed attempt. `outbox-relay migrate` applies it under the name in `history.table`.
-- It has no foreign key, so that it never locks a row of the outbox.
CREATE TABLE IF NOT EXISTS outbox_history (
    -- Several outboxes in one database can share this table.
    outbox_table VARCHAR(64)    COLLATE utf8mb4_bin NOT NULL,
    -- The row's id as text, whatever its type. A binary id is in lower-case hex.
    outbox_id    VARBINARY(767) NOT NULL,
    -- In UTC.
    failed_at    DATETIME(6)    NOT NULL,
    -- Its host and its process id.
    relay        VARCHAR(300)   NOT NULL,
    cause        VARCHAR(40)    NOT NULL,
    detail       VARCHAR(500)   NOT NULL,

    PRIMARY KEY (outbox_table, outbox_id, failed_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;
