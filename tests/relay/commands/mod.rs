//! The operator's commands.

mod reading;
pub mod tables;
