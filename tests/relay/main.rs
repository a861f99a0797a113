//! The end-to-end tests: the real binary between a real MySQL and the fakes of `testkit`.

mod commands;
mod cutover;
mod delivery;
mod demo;
mod fcm;
mod life;
mod locks;
mod messages;
mod monitoring;
mod ordering;
mod other_tables;
mod outbox;
mod own_table;
mod reference;
mod retention;
mod shutdown;
mod signs;
mod slow_lane;
mod startup;
mod store;
mod support;
mod webhooks;
