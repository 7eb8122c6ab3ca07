//! A state machine's data: rows that are sorted by key, and are read and written through typed tables.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io;
use std::marker::PhantomData;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A paged read stops once the rows that it has read are this large.
const MAX_PAGE_BYTES: usize = 2 << 20;

/// A callback that receives each row's key and value, and returns whether the scan should continue.
pub type Visit<'a> = &'a mut dyn FnMut(&str, &[u8]) -> io::Result<bool>;

pub trait Rows {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>>;
    /// Visits the rows whose keys start with `prefix`, in order, beginning at the key `from`.
    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()>;
}

pub trait RowsMut: Rows {
    /// Writes a row, or removes the row if `value` is `None`.
    fn write(&mut self, key: String, value: Option<Bytes>);
}

/// Encodes a value as MessagePack with named fields, so that a later version can add a field.
pub fn encode(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(512);
    rmp_serde::encode::write_named(&mut bytes, value).expect("what is stored is plain data");
    bytes.into_boxed_slice().into()
}

fn encode_positional(value: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(256);
    rmp_serde::encode::write(&mut bytes, value).expect("what is stored is plain data");
    bytes.into()
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(io::Error::other)
}

/// A number in a key, written as fixed-width hexadecimal so that keys sort in numeric order. A number of 2^56 or
/// more is written as 2^56 - 1.
#[derive(Clone, Copy)]
pub struct Hex(pub u64);

impl Hex {
    const WIDTH: usize = 14;

    /// Splits a key into its leading number and the text after the slash. For example, `0000000000002a/alice` gives
    /// `(42, "alice")`.
    pub fn split(key: &str) -> io::Result<(u64, &str)> {
        let (digits, rest) = key.split_at_checked(Self::WIDTH).unwrap_or_default();
        let number = u64::from_str_radix(digits, 16).map_err(io::Error::other)?;
        Ok((number, rest.strip_prefix('/').unwrap_or(rest)))
    }
}

impl Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The digits are computed by hand, because padding with `write!` is slow enough to show in a profile.
        let number = self.0.min((1 << 56) - 1);
        let digit = |index| b"0123456789abcdef"[(number >> (4 * (Self::WIDTH - 1 - index))) as usize % 16];
        let digits: [u8; Self::WIDTH] = std::array::from_fn(digit);
        f.write_str(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

/// A typed view of the rows whose keys start with one prefix. Each row holds a `T`. The methods take keys without
/// the prefix, and scans return keys without it.
pub struct Table<T> {
    prefix: Cow<'static, str>,
    /// Whether rows are encoded without their fields' names. See [`Self::positional`].
    is_positional: bool,
    row_type: PhantomData<fn() -> T>,
}

impl<T> Table<T> {
    pub const fn new(prefix: &'static str) -> Self {
        Self { prefix: Cow::Borrowed(prefix), is_positional: false, row_type: PhantomData }
    }

    /// Makes a table for rows that are written very often. Their fields are encoded by position instead of by name,
    /// so any change to the fields needs a new data format.
    pub const fn positional(prefix: &'static str) -> Self {
        Self { prefix: Cow::Borrowed(prefix), is_positional: true, row_type: PhantomData }
    }

    /// Returns the nested table whose prefix is this table's prefix followed by `part/`. Its rows may have another
    /// type.
    pub fn below<U>(&self, part: impl Display) -> Table<U> {
        Table {
            prefix: format!("{}{part}/", self.prefix).into(),
            is_positional: false,
            row_type: PhantomData,
        }
    }

    /// Returns a row's full key, including the table's prefix.
    pub fn key(&self, key: impl Display) -> String {
        use fmt::Write;
        let mut full_key = String::with_capacity(self.prefix.len() + 16);
        full_key.push_str(&self.prefix);
        write!(full_key, "{key}").expect("a string takes any write");
        full_key
    }

    /// Reads a row without decoding it.
    pub fn raw(&self, rows: &dyn Rows, key: impl Display) -> io::Result<Option<Bytes>> {
        rows.read(&self.key(key))
    }

    pub fn has(&self, rows: &dyn Rows, key: impl Display) -> io::Result<bool> {
        Ok(self.raw(rows, key)?.is_some())
    }

    pub fn remove(&self, rows: &mut dyn RowsMut, key: impl Display) {
        rows.write(self.key(key), None);
    }

    /// Visits the rows in order, starting at the key `from`. The rows are not decoded, so `visit` can [`decode`]
    /// only the fields that it needs.
    pub fn scan(
        &self,
        rows: &dyn Rows,
        from: impl Display,
        mut visit: impl FnMut(&str, &[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        rows.scan(&self.prefix, &self.key(from), &mut |key, row| visit(&key[self.prefix.len()..], row))
    }

    /// Works like [`Self::keys`], but also stops once the scanned rows reach [`MAX_PAGE_BYTES`].
    pub fn key_page(&self, rows: &dyn Rows, from: impl Display, limit: usize) -> io::Result<Vec<String>> {
        let mut keys = Vec::new();
        let mut size = 0;
        self.scan(rows, from, |key, row| {
            keys.push(key.into());
            size += row.len();
            Ok(keys.len() < limit && size < MAX_PAGE_BYTES)
        })?;
        Ok(keys)
    }

    /// Returns up to `limit` keys, starting at `from`.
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
        let key = self.key(key);
        let row = if self.is_positional { encode_positional(value) } else { encode(value) };
        rows.write(key, Some(row));
    }

    /// Returns up to `limit` rows, starting at `from`, and stops early once they reach [`MAX_PAGE_BYTES`]. The page
    /// is empty only if no rows remain.
    pub fn page(&self, rows: &dyn Rows, from: impl Display, limit: usize) -> io::Result<Vec<(String, T)>> {
        let mut page = Vec::new();
        let mut size = 0;
        self.scan(rows, from, |key, row| {
            page.push((key.into(), decode(row)?));
            size += row.len();
            Ok(page.len() < limit && size < MAX_PAGE_BYTES)
        })?;
        Ok(page)
    }

    /// Returns every row. Use this only on a table that is known to be small.
    pub fn all(&self, rows: &dyn Rows) -> io::Result<Vec<(String, T)>> {
        let mut all = Vec::new();
        self.scan(rows, "", |key, row| {
            let value = decode(row)?;
            all.push((key.into(), value));
            Ok(true)
        })?;
        Ok(all)
    }
}
