//! The other tests are only as good as these tools.

mod fcm;
mod mysql;
mod proxy;
