-- One row for each outbox row that a device has confirmed. `outbox-relay migrate` applies it under the name in
-- `acks.table`. It has no foreign key, so that it never locks a row of the outbox.
CREATE TABLE IF NOT EXISTS outbox_receipts (
    -- Several outboxes in one database can share this table.
    outbox_table VARCHAR(64)    COLLATE utf8mb4_bin NOT NULL,
    -- The row's id as text, whatever its type. A binary id is in lower-case hex.
    outbox_id    VARBINARY(767) NOT NULL,
    -- Of the attempt whose receipt came first.
    sent_at      TIMESTAMP(6)   NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    confirmed_at TIMESTAMP(6)   NOT NULL DEFAULT CURRENT_TIMESTAMP(6),

    PRIMARY KEY (outbox_table, outbox_id),
    KEY sent (outbox_table, sent_at)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;
