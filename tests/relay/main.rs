//! The end-to-end tests: the real binary between a real MySQL and the fakes of `testkit`.

mod commands;
mod demo;
mod monitoring;
mod reference;
mod retention;
mod support;
