//! What `doctor` asks the server. Nothing here writes or locks, and no cost grows with the table.

mod grants;
mod overdue;
mod server;
mod table;

pub use self::{
    grants::{Account, is_denial},
    overdue::Count,
    server::{Server, Tls},
};
pub use super::connection::replica::Role;
