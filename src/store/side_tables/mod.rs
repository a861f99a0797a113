//! The relay's tables beside the outbox.

pub mod history;
pub mod receipts;
