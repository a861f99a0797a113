-- The rental outbox for a new installation, one row per recipient. The application owns this table:
-- apply the file with its migrations, after `member` and `notifications` exist.
CREATE TABLE IF NOT EXISTS notification_push_outbox (
    notification_push_outbox_id BIGINT       NOT NULL AUTO_INCREMENT,
    notification_id             BIGINT       NOT NULL,
    receiver_id                 BIGINT       NOT NULL,
    delivery_status             ENUM('PENDING','SENT','FAILED','EXPIRED') NOT NULL,
    retry_count                 INT          NOT NULL,
    next_retry_at               DATETIME(6)  NOT NULL,
    last_error                  VARCHAR(500) NULL,
    created_at                  DATETIME(6)  NOT NULL,
    updated_at                  DATETIME(6)  NOT NULL,
    PRIMARY KEY (notification_push_outbox_id),
    KEY idx_push_outbox_delivery (delivery_status, next_retry_at),
    KEY idx_push_outbox_purge    (delivery_status, created_at),
    CONSTRAINT fk_push_outbox_notification FOREIGN KEY (notification_id) REFERENCES notifications (notification_id) ON DELETE CASCADE,
    CONSTRAINT fk_push_outbox_receiver     FOREIGN KEY (receiver_id)     REFERENCES member (member_id)             ON DELETE CASCADE
) DEFAULT CHARSET = utf8mb4;
