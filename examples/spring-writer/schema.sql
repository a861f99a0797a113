-- The example's own tables. It also needs `member`, `notifications` and `notification_push_outbox`.
CREATE TABLE item (
    item_id BIGINT       NOT NULL AUTO_INCREMENT PRIMARY KEY,
    name    VARCHAR(255) NOT NULL,
    stock   INT          NOT NULL,
    version BIGINT       NOT NULL DEFAULT 0,
    CONSTRAINT item_in_stock CHECK (stock >= 0)
) DEFAULT CHARSET = utf8mb4;

CREATE TABLE rental (
    rental_id BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    member_id BIGINT NOT NULL,
    item_id   BIGINT NOT NULL
);
