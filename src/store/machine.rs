//! What the store replicates: any number of state machines, each with rows of its own.

use std::io;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub trait Machine: Send + Sync + 'static {
    /// Written in the log, so it never changes.
    const NAME: &'static str;
    type Command: Serialize + DeserializeOwned;
    type Reply: Serialize + DeserializeOwned;
    type Query: Serialize + DeserializeOwned;
    type Answer: Serialize + DeserializeOwned;

    /// Runs on every replica, so it may depend on nothing but its arguments. A refusal is a `Reply`; an
    /// error means that this replica's disk has failed.
    fn apply(rows: &mut dyn RowsMut, stamp: Stamp, command: Self::Command) -> io::Result<Self::Reply>;

    /// Runs on the leader, once it has confirmed that it leads and has applied its log.
    fn answer(&self, rows: &dyn Rows, reign: Reign, query: Self::Query) -> io::Result<Self::Answer>;

    /// Asked of the leader again and again. What it gives is applied in this reign or not at all.
    fn due(&self, rows: &dyn Rows, reign: Reign) -> io::Result<Vec<Self::Command>>;

    /// Such a command is refused while a disk is nearly full.
    fn adds_data(_: &Self::Command) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// Higher for each entry, and below 2^53.
    pub fence: u64,
}

/// One unbroken time as the store's leader.
#[derive(Clone, Copy, Debug)]
pub struct Reign {
    pub term: u64,
    pub now: Instant,
}

pub trait Rows {
    fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
    /// In the order of their keys.
    fn read_all(&self, prefix: &str) -> io::Result<Vec<(String, Vec<u8>)>>;
}

pub trait RowsMut: Rows {
    /// `None` removes the row.
    fn write(&mut self, key: &str, value: Option<&[u8]>) -> io::Result<()>;
}

/// The rows whose keys start with one prefix, each holding a `T` as JSON.
pub struct Table<T>(&'static str, std::marker::PhantomData<fn() -> T>);

impl<T: Serialize + DeserializeOwned> Table<T> {
    pub const fn new(prefix: &'static str) -> Self {
        Self(prefix, std::marker::PhantomData)
    }

    pub fn get(&self, rows: &dyn Rows, key: impl std::fmt::Display) -> io::Result<Option<T>> {
        rows.read(&format!("{}{key}", self.0))?.map(|row| Ok(serde_json::from_slice(&row)?)).transpose()
    }

    pub fn all(&self, rows: &dyn Rows) -> io::Result<Vec<(String, T)>> {
        let decode =
            |(key, row): (String, Vec<u8>)| Ok((key[self.0.len()..].into(), serde_json::from_slice(&row)?));
        rows.read_all(self.0)?.into_iter().map(decode).collect()
    }

    pub fn put(&self, rows: &mut dyn RowsMut, key: impl std::fmt::Display, value: &T) -> io::Result<()> {
        rows.write(&format!("{}{key}", self.0), Some(&serde_json::to_vec(value)?))
    }

    pub fn remove(&self, rows: &mut dyn RowsMut, key: impl std::fmt::Display) -> io::Result<()> {
        rows.write(&format!("{}{key}", self.0), None)
    }
}

/// A [`Machine`] with its types erased.
pub trait AnyMachine: Send + Sync {
    fn name(&self) -> &'static str;
    fn apply(&self, rows: &mut dyn RowsMut, stamp: Stamp, command: &[u8]) -> io::Result<Value>;
    /// Refuses here what would stop every replica if it reached the log. Says whether it adds data.
    fn vet(&self, command: &Value) -> io::Result<bool>;
    fn answer(&self, rows: &dyn Rows, reign: Reign, query: &Value) -> io::Result<Value>;
    fn due(&self, rows: &dyn Rows, reign: Reign) -> io::Result<Vec<Value>>;
}

impl<M: Machine> AnyMachine for M {
    fn name(&self) -> &'static str {
        M::NAME
    }

    fn apply(&self, rows: &mut dyn RowsMut, stamp: Stamp, command: &[u8]) -> io::Result<Value> {
        Ok(serde_json::to_value(M::apply(rows, stamp, serde_json::from_slice(command)?)?)?)
    }

    fn vet(&self, command: &Value) -> io::Result<bool> {
        Ok(M::adds_data(&serde::Deserialize::deserialize(command)?))
    }

    fn answer(&self, rows: &dyn Rows, reign: Reign, query: &Value) -> io::Result<Value> {
        Ok(serde_json::to_value(Machine::answer(
            self,
            rows,
            reign,
            serde::Deserialize::deserialize(query)?,
        )?)?)
    }

    fn due(&self, rows: &dyn Rows, reign: Reign) -> io::Result<Vec<Value>> {
        Machine::due(self, rows, reign)?.iter().map(|command| Ok(serde_json::to_value(command)?)).collect()
    }
}

#[derive(Clone, Default)]
pub struct Machines(pub Vec<std::sync::Arc<dyn AnyMachine>>);

impl Machines {
    pub(super) fn named(&self, name: &str) -> io::Result<&dyn AnyMachine> {
        let machine = self.0.iter().find(|machine| machine.name() == name).map(|machine| &**machine);
        machine.ok_or_else(|| io::Error::other(format!("this version has no {name:?}; upgrade this node")))
    }
}

#[cfg(test)]
impl Rows for std::collections::BTreeMap<String, Vec<u8>> {
    fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.get(key).cloned())
    }

    fn read_all(&self, prefix: &str) -> io::Result<Vec<(String, Vec<u8>)>> {
        Ok(self.clone().into_iter().filter(|(key, _)| key.starts_with(prefix)).collect())
    }
}

#[cfg(test)]
impl RowsMut for std::collections::BTreeMap<String, Vec<u8>> {
    fn write(&mut self, key: &str, value: Option<&[u8]>) -> io::Result<()> {
        self.remove(key);
        self.extend(value.map(|value| (key.into(), value.into())));
        Ok(())
    }
}
