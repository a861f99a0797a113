//! Throwaway real MySQL and MariaDB servers.

mod binary;
mod database;
mod launcher;
mod server;
mod source;

pub use database::Database;
pub use server::{Mysql, MysqlBuilder};
