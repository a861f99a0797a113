//! The side table that records receipts.
