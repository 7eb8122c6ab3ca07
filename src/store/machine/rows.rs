//! What a machine keeps: rows in the order of their keys, read and written as typed tables.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io;
use std::marker::PhantomData;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const PAGE_SIZE: usize = 2 << 20;

/// Is given each row in turn, and says whether to go on.
pub type Visit<'a> = &'a mut dyn FnMut(&str, &[u8]) -> io::Result<bool>;

pub trait Rows {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>>;
    /// Visits the rows whose keys start with `prefix`, in order, beginning at the key `from`.
    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()>;
}

pub trait RowsMut: Rows {
    /// `None` removes the row.
    fn write(&mut self, key: String, value: Option<Bytes>);
}

/// MessagePack with named fields, so that a later version can add one.
pub fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(512);
    rmp_serde::encode::write_named(&mut bytes, value).expect("what is stored is plain data");
    bytes.into_boxed_slice().into()
}

fn encode_tersely(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(256);
    rmp_serde::encode::write(&mut bytes, value).expect("what is stored is plain data");
    bytes.into()
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(io::Error::other)
}

/// A number in a key. Such keys sort as their numbers do, up to 2^56.
#[derive(Clone, Copy)]
pub struct Hex(pub u64);

impl Hex {
    const WIDTH: usize = 14;

    /// The number that a key starts with, and what follows its slash.
    pub fn split(key: &str) -> io::Result<(u64, &str)> {
        let (digits, rest) = key.split_at_checked(Self::WIDTH).unwrap_or_default();
        let number = u64::from_str_radix(digits, 16).map_err(io::Error::other)?;
        Ok((number, rest.strip_prefix('/').unwrap_or(rest)))
    }
}

impl Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Padding with `write!` shows in a profile.
        let number = self.0.min((1 << 56) - 1);
        let digit = |place| b"0123456789abcdef"[(number >> (4 * (Self::WIDTH - 1 - place))) as usize % 16];
        f.write_str(
            str::from_utf8(&std::array::from_fn::<_, { Self::WIDTH }, _>(digit)).map_err(|_| fmt::Error)?,
        )
    }
}

/// The rows whose keys start with one prefix, each holding a `T`.
pub struct Table<T> {
    prefix: Cow<'static, str>,
    is_terse: bool,
    holds: PhantomData<fn() -> T>,
}

impl<T> Table<T> {
    pub const fn new(prefix: &'static str) -> Self {
        Self { prefix: Cow::Borrowed(prefix), is_terse: false, holds: PhantomData }
    }

    /// For rows that are written very often. Their fields go by position, so any change to them is a new format.
    pub const fn terse(prefix: &'static str) -> Self {
        Self { prefix: Cow::Borrowed(prefix), is_terse: true, holds: PhantomData }
    }

    /// The rows below `part/`, which may hold something else.
    pub fn below<U>(&self, part: impl Display) -> Table<U> {
        Table { prefix: format!("{}{part}/", self.prefix).into(), is_terse: false, holds: PhantomData }
    }

    /// The row's whole key.
    pub fn key(&self, key: impl Display) -> String {
        use fmt::Write;
        let mut whole = String::with_capacity(self.prefix.len() + 16);
        whole.push_str(&self.prefix);
        write!(whole, "{key}").expect("a string takes any write");
        whole
    }

    pub fn raw(&self, rows: &dyn Rows, key: impl Display) -> io::Result<Option<Bytes>> {
        rows.read(&self.key(key))
    }

    pub fn has(&self, rows: &dyn Rows, key: impl Display) -> io::Result<bool> {
        Ok(self.raw(rows, key)?.is_some())
    }

    pub fn remove(&self, rows: &mut dyn RowsMut, key: impl Display) {
        rows.write(self.key(key), None);
    }

    /// Leaves it to `visit` to [`decode`] as much of each row as it needs.
    pub fn scan(
        &self,
        rows: &dyn Rows,
        from: impl Display,
        mut visit: impl FnMut(&str, &[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        rows.scan(&self.prefix, &self.key(from), &mut |key, row| visit(&key[self.prefix.len()..], row))
    }

    /// Like [`Self::keys`], but it stops early once it has passed over a few large rows.
    pub fn some_keys(&self, rows: &dyn Rows, from: impl Display, limit: usize) -> io::Result<Vec<String>> {
        let (mut keys, mut size) = (Vec::new(), 0);
        self.scan(rows, from, |key, row| {
            keys.push(key.into());
            size += row.len();
            Ok(keys.len() < limit && size < PAGE_SIZE)
        })?;
        Ok(keys)
    }

    pub fn keys(&self, rows: &dyn Rows, from: impl Display, limit: usize) -> io::Result<Vec<String>> {
        let mut keys = Vec::new();
        self.scan(rows, from, |key, _| {
            keys.push(key.into());
            Ok(keys.len() < limit)
        })?;
        keys.truncate(limit);
        Ok(keys)
    }
}

impl<T: Serialize + DeserializeOwned> Table<T> {
    pub fn get(&self, rows: &dyn Rows, key: impl Display) -> io::Result<Option<T>> {
        self.raw(rows, key)?.map(|row| decode(&row)).transpose()
    }

    pub fn put(&self, rows: &mut dyn RowsMut, key: impl Display, value: &T) {
        rows.write(self.key(key), Some(if self.is_terse { encode_tersely(value) } else { encode(value) }));
    }

    /// Up to `limit` rows, and fewer if they are large, but at least one if there is any.
    pub fn page(&self, rows: &dyn Rows, from: impl Display, limit: usize) -> io::Result<Vec<(String, T)>> {
        let (mut page, mut size) = (Vec::new(), 0);
        self.scan(rows, from, |key, row| {
            page.push((key.into(), decode(row)?));
            size += row.len();
            Ok(page.len() < limit && size < PAGE_SIZE)
        })?;
        Ok(page)
    }

    /// For a table that is known to be small.
    pub fn all(&self, rows: &dyn Rows) -> io::Result<Vec<(String, T)>> {
        let mut all = Vec::new();
        self.scan(rows, "", |key, row| decode(row).map(|row| all.push((key.into(), row))).map(|()| true))?;
        Ok(all)
    }
}
