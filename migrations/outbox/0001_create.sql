-- The relay's own outbox. `outbox-relay migrate` applies it under the name in `outbox.table`.
-- Times are TIMESTAMPs, so they are right in whatever zone the writer's session is.
CREATE TABLE IF NOT EXISTS outbox (
    id            BIGINT       NOT NULL AUTO_INCREMENT PRIMARY KEY,

    -- The writer's columns. Only the payload is required.
    payload       MEDIUMTEXT   NOT NULL,
    kind          VARCHAR(64)  NULL,
    recipient     VARCHAR(191) NULL,
    destination   VARCHAR(64)  COLLATE utf8mb4_bin NOT NULL DEFAULT '',
    ordering_key  VARCHAR(191) COLLATE utf8mb4_bin NULL,
    dedupe_key    VARCHAR(191) COLLATE utf8mb4_bin NULL,
    deliver_at    TIMESTAMP(6) NULL DEFAULT NULL,
    expires_at    TIMESTAMP(6) NULL DEFAULT NULL,

    -- The relay's columns.
    status        ENUM('PENDING', 'SENT', 'FAILED', 'EXPIRED') NOT NULL DEFAULT 'PENDING',
    retry_count   INT          NOT NULL DEFAULT 0,
    -- A new row starts with a minute's head start, which covers its first lease: that claim touches no index.
    next_retry_at TIMESTAMP(6) NOT NULL DEFAULT (COALESCE(deliver_at, FROM_UNIXTIME(UNIX_TIMESTAMP() + 60))),
    last_error    VARCHAR(500) NULL,
    created_at    TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    updated_at    TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),

    -- These two never change for a row without an ordering key, so it pays nothing for their index.
    pending_key   VARCHAR(191) COLLATE utf8mb4_bin AS (IF(status = 'PENDING', ordering_key, NULL)) STORED,
    key_leased    BOOLEAN AS (ordering_key IS NOT NULL AND status = 'PENDING' AND retry_count > 0 AND last_error IS NULL) STORED,

    UNIQUE KEY dedupe (dedupe_key),
    KEY due (status, destination, next_retry_at),
    KEY ordering (pending_key, key_leased),
    -- Without the status, so that a settle moves one index entry, not two.
    KEY created (created_at)
) DEFAULT CHARSET = utf8mb4;
