//! The other tests are only as good as these tools.

mod cleanup;
mod fcm;
mod mysql;
mod proxy;
