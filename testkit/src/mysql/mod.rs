//! Throwaway real MySQL and MariaDB servers.

mod binary;
mod database;
mod fake_login;
mod launcher;
mod replication;
mod server;
pub(crate) mod source;

pub use database::Database;
pub use fake_login::FakeLogin;
pub use server::{Mysql, MysqlBuilder};
