//! The end-to-end tests: the real binary between a real MySQL and the fakes of `testkit`.

mod commands;
mod demo;
mod monitoring;
mod ordering;
mod other_tables;
mod outbox;
mod own_table;
mod reference;
mod retention;
mod slow_lane;
mod support;
mod webhooks;
