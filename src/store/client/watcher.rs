//! Follows a [`Watched`] value from any node.

use std::marker::PhantomData;

use crate::store::machine::watch::{Watch, Watched};
use crate::store::{Store, StoreError, unavailable};

pub struct Watcher<W> {
    store: Store,
    /// The version of the value that was last returned.
    seen: Option<u64>,
    watched: PhantomData<fn() -> W>,
}

impl Store {
    pub fn watch<W: Watched>(&self) -> Watcher<W> {
        Watcher { store: self.clone(), seen: None, watched: PhantomData }
    }

    /// Reads a watched value once.
    pub async fn current<W: Watched>(&self) -> Result<W::Value, StoreError> {
        let answer = self.read(&Watch::<W>::since(None)).await?;
        answer.map(|(_, value)| value).ok_or_else(|| unavailable("the leader's answer has no value"))
    }
}

impl<W: Watched> Watcher<W> {
    /// The first call returns the current value, and each later call waits for a change. A call keeps trying for as
    /// long as the store is unavailable.
    pub async fn next(&mut self) -> W::Value {
        loop {
            if let Some((version, value)) = self.store.long_poll(&Watch::<W>::since(self.seen)).await {
                self.seen = Some(version);
                return value;
            }
        }
    }
}
