//! Loads a batch, and finds out whose fault it is if that fails.

use super::{Dispatcher, memory::Reservation};
use crate::{
    row::{Cause, Failure, Fault, RowId, Source},
    store::{self, Bisection, Loaded},
};

pub struct LoadedRow {
    /// Never empty.
    pub sources: Vec<Source>,
    pub reservation: Reservation,
}

impl AsRef<[Source]> for LoadedRow {
    fn as_ref(&self) -> &[Source] {
        &self.sources
    }
}

#[derive(Default)]
pub struct Batch {
    loaded: Loaded<LoadedRow>,
    /// What the rows would take from the memory budget, those that did not fit included.
    cost: usize,
    /// What failed the whole batch.
    failure: Option<Failure>,
}

impl Batch {
    pub fn take(&mut self, id: &RowId) -> Result<LoadedRow, Failure> {
        let not_loaded = || Cause::NotLoaded.because(Fault::Row, "message.load returned nothing for this row");
        self.loaded.remove(id).unwrap_or_else(|| Err(self.failure.clone().unwrap_or_else(not_loaded)))
    }
}

impl Dispatcher {
    pub(super) async fn load(&self, ids: &[RowId]) -> Batch {
        let mut batch = Batch::default();
        if ids.is_empty() {
            return batch;
        }
        let result = self.load_apart(ids, &mut batch).await;
        self.memory.expect(batch.cost / ids.len());
        self.context.refusals.load.record(result.as_ref().err());
        if let Err(error) = result {
            // A query that fails for every row pauses the destination, whose probes then try it again.
            let failure =
                load_failure(&error, if error.is_temporary() { Fault::Configuration } else { Fault::Destination });
            self.limiter.checked(&Err(batch.failure.insert(failure).clone()));
        }
        batch
    }

    /// If the query runs but one row's data breaks it, halves the batch until that row is alone.
    async fn load_apart(&self, ids: &[RowId], Batch { loaded, cost, .. }: &mut Batch) -> store::Result<()> {
        let store = &self.context.store;
        let mut admit = |earlier: Option<LoadedRow>, source: Source| {
            let own_cost = self.memory.cost(source.size());
            *cost += own_cost;
            if let Some(mut row) = earlier {
                row.sources.push(source);
                self.memory.enlarge(&mut row.reservation, own_cost);
                return Ok(row);
            }
            let no_room = || Cause::NotStarted.because(Fault::Nobody, "dispatch.max_bytes_in_flight was used up");
            Ok(LoadedRow { reservation: self.memory.reserve(own_cost).ok_or_else(no_room)?, sources: vec![source] })
        };
        let mut parts = Bisection::of(ids);
        while let Some(part) = parts.next() {
            match store.load_with(part, &mut admit).await {
                Ok(rows) if loaded.is_empty() => *loaded = rows,
                Ok(rows) => loaded.extend(rows),
                Err(error) if error.is_temporary() => return Err(error),
                Err(error) => {
                    store.load(&[]).await?;
                    if let Some(id) = parts.failed(part) {
                        loaded.insert(id.clone(), Err(load_failure(&error.without_data(), Fault::Configuration)));
                    }
                }
            }
        }
        Ok(())
    }
}

fn load_failure(error: &store::Error, fault: Fault) -> Failure {
    Cause::LoadFailed.because(fault, format!("message.load failed: {error}"))
}
