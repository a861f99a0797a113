//! Loads a batch, and finds out whose fault it is if that fails.

use std::sync::atomic::Ordering::Relaxed;

use super::Dispatcher;
use crate::{
    row::{Cause, Failure, Fault, RowId, Source},
    store::{self, Loaded},
};

#[derive(Default)]
pub struct Sources {
    loaded: Loaded,
    /// What failed the whole batch.
    failure: Option<Failure>,
}

impl Sources {
    pub fn take(&mut self, id: &RowId) -> Result<Source, Failure> {
        let not_loaded = || Cause::NotLoaded.because(Fault::Transient, "message.load returned nothing for this row");
        self.loaded.remove(id).unwrap_or_else(|| Err(self.failure.clone().unwrap_or_else(not_loaded)))
    }
}

impl Dispatcher {
    pub(super) async fn load(&self, ids: &[RowId]) -> Sources {
        let mut sources = Sources::default();
        if ids.is_empty() {
            return sources;
        }
        let result = self.load_apart(ids, &mut sources.loaded).await;
        let is_broken = result.as_ref().is_err_and(|error| !error.is_temporary());
        self.context.broken.load.store(is_broken, Relaxed);
        sources.failure = result
            .err()
            .map(|error| load_failure(&error, if is_broken { Fault::Destination } else { Fault::Configuration }));
        sources
    }

    /// If the query runs but one row's data breaks it, halves the batch until that row is alone.
    async fn load_apart(&self, ids: &[RowId], loaded: &mut Loaded) -> store::Result<()> {
        let store = &self.context.store;
        let mut batches = vec![ids];
        while let Some(batch) = batches.pop() {
            match store.load(batch).await {
                Ok(rows) if loaded.is_empty() => *loaded = rows,
                Ok(rows) => loaded.extend(rows),
                Err(error) if error.is_temporary() => return Err(error),
                Err(error) => {
                    store.load(&[]).await?;
                    match batch {
                        [id] => drop(
                            loaded.insert(id.clone(), Err(load_failure(&error.without_data(), Fault::Configuration))),
                        ),
                        _ => batches.extend(batch.chunks(batch.len().div_ceil(2))),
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
