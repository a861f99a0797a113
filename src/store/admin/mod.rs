//! What operators and retention say to MySQL: searches, replays, purges and migrations.

pub mod edit;
pub mod filter;
pub mod find;
pub mod migrations;
pub mod purge;
pub mod search;
