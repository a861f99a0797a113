//! Which servers `database.url` leads to now, judged by where the last connections arrived.
//!
//! An address that has moved never returns to the old server, so only the newest counts. A load balancer over a
//! cluster does return. Then all of its servers count, or each new connection would close the others.

use std::{collections::VecDeque, sync::Arc};

/// With the address check's connections alone, about half a minute.
const REMEMBERED: usize = 16;

/// Tells one server from another.
pub(in crate::store) type Backend = Arc<str>;

#[derive(Default)]
pub(in crate::store) struct Backends {
    /// The newest comes last.
    arrivals: VecDeque<Backend>,
    current: Vec<Backend>,
}

impl Backends {
    pub fn arrived_at(&mut self, backend: Backend) {
        if self.arrivals.len() == REMEMBERED {
            self.arrivals.pop_front();
        }
        self.arrivals.push_back(backend.clone());

        let mut visits = Vec::from(self.arrivals.clone());
        visits.dedup();
        let has_returned = (1..visits.len()).any(|index| visits[..index].contains(&visits[index]));
        self.current = if has_returned { visits } else { vec![backend] };
    }

    pub fn is_current(&self, backend: &Backend) -> bool {
        self.current.contains(backend)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a server.
    fn current_after(arrivals: &str) -> String {
        let mut backends = Backends::default();
        arrivals.chars().for_each(|name| backends.arrived_at(name.to_string().into()));
        "abc".chars().filter(|name| backends.is_current(&name.to_string().into())).collect()
    }

    #[test]
    fn a_move_is_followed_at_the_first_connection() {
        assert_eq!(["aaa", "aaab", "aaabbc"].map(current_after), ["a", "b", "c"]);
    }

    #[test]
    fn the_servers_of_a_load_balancer_all_count_until_it_stops_choosing_them() {
        assert_eq!(["aba", "abaaabbba", "abcabc"].map(current_after), ["ab", "ab", "abc"]);
        assert_eq!(current_after(&format!("abab{}", "b".repeat(REMEMBERED))), "b");
    }
}
