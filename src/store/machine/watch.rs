//! Values that every node follows, such as the table of roles. Each value has a version, and a node long-polls the
//! leader until the version differs from the one that the node has seen.

use std::io;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Query;
use super::rows::{Rows, decode};

pub trait Watched: 'static {
    /// The name that identifies the query on the wire.
    const NAME: &'static str;
    type Value: Serialize + DeserializeOwned;

    /// Returns the key of the row that holds the version. Every change to the value must write this row.
    fn version_row() -> String;

    fn version(rows: &dyn Rows) -> io::Result<u64> {
        rows.read(&Self::version_row())?.map_or(Ok(0), |row| decode(&row))
    }

    /// Reads the value. `seen` is the version that the caller last saw, for a value that consists of changes.
    fn read(rows: &dyn Rows, seen: Option<u64>) -> io::Result<Self::Value>;
}

/// The query for a [`Watched`] value.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Watch<W> {
    seen: Option<u64>,
    #[serde(skip)]
    watched: PhantomData<fn() -> W>,
}

impl<W: Watched> Watch<W> {
    pub fn since(seen: Option<u64>) -> Self {
        Self { seen, watched: PhantomData }
    }

    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let version = W::version(rows)?;
        (self.seen != Some(version)).then(|| Ok((version, W::read(rows, self.seen)?))).transpose()
    }
}

impl<W: Watched> Query for Watch<W> {
    const NAME: &'static str = W::NAME;
    /// The version and the value, or `None` if the caller has seen that version.
    type Answer = Option<(u64, W::Value)>;

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.seen == Some(W::version(rows)?)).then(W::version_row))
    }
}
