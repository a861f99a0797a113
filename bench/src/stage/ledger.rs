//! The record of what arrived.

use std::{collections::BTreeMap, time::Instant};

#[derive(Clone, Copy)]
pub struct Arrival {
    pub id: u64,
    pub at: Instant,
}

#[derive(Default)]
pub struct Ledger {
    /// Accepted or not.
    pub requests: usize,
    /// In order of arrival.
    pub accepted: Vec<Arrival>,
}

impl Ledger {
    /// Says what is wrong, unless exactly the `expected` rows were accepted, once each.
    pub fn fault(&self, expected: &[u64]) -> Option<String> {
        let mut surplus = BTreeMap::<u64, i64>::from_iter(expected.iter().map(|id| (*id, -1)));
        for arrival in &self.accepted {
            *surplus.entry(arrival.id).or_default() += 1;
        }
        surplus.retain(|_, count| *count != 0);
        let (example, _) = surplus.first_key_value()?;
        let missing = surplus.values().filter(|count| **count < 0).count();
        let extra = surplus.len() - missing;
        Some(format!("{missing} rows never arrived and {extra} arrived too often; the first of them is {example}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault_after(ids: &[u64]) -> Option<String> {
        let accepted = ids.iter().map(|&id| Arrival { id, at: Instant::now() }).collect();
        Ledger { requests: ids.len(), accepted }.fault(&[1, 2, 3])
    }

    #[test]
    fn each_row_once_in_any_order_is_no_fault() {
        assert_eq!(fault_after(&[3, 1, 2]), None);
    }

    #[test]
    fn a_duplicate_does_not_make_up_for_a_lost_row() {
        assert!(fault_after(&[1, 3, 3]).unwrap().starts_with("1 rows never arrived and 1 arrived too often"));
    }

    #[test]
    fn a_row_that_was_not_due_is_a_fault() {
        assert!(fault_after(&[1, 2, 3, 9]).unwrap().ends_with("is 9"));
    }
}
