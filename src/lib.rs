//! A relay for MySQL outbox tables.
