//! Chooses the reply to a request.

use std::collections::VecDeque;

use super::Reply;

/// Queued replies first, then a rule.
pub(crate) struct Script<R> {
    pub queue: VecDeque<Reply>,
    pub rule: Box<dyn FnMut(&R) -> Reply + Send>,
}

impl<R> Default for Script<R> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), rule: Box::new(|_| Reply::ok()) }
    }
}

impl<R> Script<R> {
    pub fn reply(&mut self, request: &R) -> Reply {
        self.queue.pop_front().unwrap_or_else(|| (self.rule)(request))
    }
}
