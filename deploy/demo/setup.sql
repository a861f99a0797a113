-- For docker-compose.yml: the relay's account, three members, and a stand-in for the application.

SET NAMES utf8mb4;
-- The application writes Asia/Seoul wall-clock time. The event below keeps this zone.
SET time_zone = '+09:00';

CREATE USER relay IDENTIFIED BY 'demo';
GRANT SELECT, UPDATE, DELETE ON notification_push_outbox TO relay;
GRANT SELECT ON notifications TO relay;
GRANT SELECT (member_id, fcm_token), UPDATE (fcm_token) ON member TO relay;
GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO relay;

-- For the brokers' profiles, whose relays create their own tables.
CREATE DATABASE to_kafka;
CREATE DATABASE to_rabbitmq;
GRANT ALL ON to_kafka.* TO relay;
GRANT ALL ON to_rabbitmq.* TO relay;

-- The fake FCM answers a token that names an error with that error.
INSERT INTO member (member_id, name, student_id, role, fcm_token, created_at, updated_at) VALUES
    (1, 'member 1', '1', 'USER', 'token-1', NOW(6), NOW(6)),
    (2, 'member 2', '2', 'USER', 'token-2', NOW(6), NOW(6)),
    (3, 'member 3', '3', 'USER', 'unregistered', NOW(6), NOW(6));

DELIMITER //
CREATE EVENT approve_a_rental ON SCHEDULE EVERY 1 SECOND DO
BEGIN
    DECLARE receiver BIGINT DEFAULT 1 + SECOND(NOW()) % 2;
    IF SECOND(NOW()) = 0 THEN
        SET receiver = 3;
    END IF;
    START TRANSACTION;
    INSERT INTO notifications (member_id, type, format_values, is_read, created_at)
    VALUES (receiver, 'USER_RENTAL_APPROVED', '우산', FALSE, NOW(6));
    INSERT INTO notification_push_outbox
        (notification_id, receiver_id, delivery_status, retry_count, next_retry_at, created_at, updated_at)
    VALUES (LAST_INSERT_ID(), receiver, 'PENDING', 0, NOW(6) + INTERVAL 60 SECOND, NOW(6), NOW(6));
    COMMIT;
END//
DELIMITER ;
