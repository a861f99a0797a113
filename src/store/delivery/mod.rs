//! What delivery says to MySQL: it finds due rows, claims and loads them, and writes their results.

pub mod backlog;
pub mod claim;
pub mod claimed;
pub mod load;
pub mod ordering;
pub mod runs;
pub mod scan;
pub mod settle;
pub mod zone_release;
