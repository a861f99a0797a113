//! The end-to-end tests: the real binary between a real MySQL and the fakes of `testkit`.

mod demo;
mod monitoring;
mod reference;
mod support;
