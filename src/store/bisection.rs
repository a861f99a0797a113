//! Finds the few items of a batch that MySQL refuses, by halving each part that fails.

/// Yields the parts that are still to be tried, starting with the whole batch.
pub struct Bisection<'a, T>(Vec<&'a [T]>);

impl<'a, T> Bisection<'a, T> {
    pub fn of(batch: &'a [T]) -> Self {
        Self(vec![batch])
    }

    /// Returns the item at fault if the part has only one. Otherwise its halves come next.
    pub fn failed(&mut self, part: &'a [T]) -> Option<&'a T> {
        if let [item] = part {
            return Some(item);
        }
        self.0.extend(part.chunks(part.len().div_ceil(2)));
        None
    }
}

impl<'a, T> Iterator for Bisection<'a, T> {
    type Item = &'a [T];

    fn next(&mut self) -> Option<Self::Item> {
        self.0.pop()
    }
}
