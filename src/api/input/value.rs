//! A serde deserializer for one value of a body or query, which knows what each type is called in plain words.

use std::borrow::Cow;
use std::fmt::{self, Display};

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::error::{InputError, list};
use crate::json::Fields;

/// The fields that hold users' own JSON, in which `null` is a value like any other.
const VERBATIM_FIELDS: [&str; 4] = ["data", "state", "input", "output"];
/// Up to here, a floating-point number holds every whole number exactly.
const MAX_EXACT_FLOAT: f64 = (1_u64 << 53) as f64;

type Result<T> = std::result::Result<T, InputError>;

pub enum Value<'de> {
    Json(&'de RawValue),
    /// A whole query, which reads as an object.
    Query(&'de str),
    /// One parameter of a query. It is text, and reads as a number or a boolean where one is expected.
    Parameter(Cow<'de, str>),
}

impl<'de> Value<'de> {
    /// The value as it was written.
    fn source(&self) -> &str {
        match self {
            Self::Json(raw) => raw.get(),
            Self::Query(text) => text,
            Self::Parameter(text) => text,
        }
    }

    fn is_null(&self) -> bool {
        matches!(self, Self::Json(raw) if raw.get() == "null")
    }

    fn must_be(&self, expected: impl Display) -> InputError {
        InputError::must_be(expected, self)
    }

    fn json<T: serde::Deserialize<'de>>(&self) -> Option<T> {
        if let Self::Json(raw) = self { serde_json::from_str(raw.get()).ok() } else { None }
    }

    fn text(&self) -> Option<String> {
        if let Self::Parameter(text) = self { Some(text.to_string()) } else { self.json() }
    }

    /// Some languages write every number with a fraction or an exponent, as in `5.0` or `1e9`.
    fn integer<T: TryFrom<i128> + Display>(&self, least: T, most: T) -> Result<T> {
        let whole_float =
            || self.json::<f64>().filter(|float| float.fract() == 0.0 && float.abs() <= MAX_EXACT_FLOAT);
        let number = self.source().parse().ok().or_else(|| whole_float().map(|float| float as i128));
        let Some(number) = number else { return Err(self.must_be("a whole number")) };
        T::try_from(number).map_err(|_| match number {
            ..0 => self.must_be(format_args!("at least {least}")),
            _ => self.must_be(format_args!("at most {most}")),
        })
    }

    fn fields(&self) -> Result<Vec<(String, Self)>> {
        if let Self::Query(query) = self {
            let pairs = url::form_urlencoded::parse(query.as_bytes());
            return Ok(pairs.map(|(name, value)| (name.into(), Self::Parameter(value))).collect());
        }
        let Fields(fields) = self.json().ok_or_else(|| self.must_be("an object"))?;
        Ok(fields.into_iter().map(|(name, value)| (name, Self::Json(value))).collect())
    }
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(raw) if raw.get().starts_with('[') => f.write_str("a list"),
            Self::Json(raw) if raw.get().starts_with('{') => f.write_str("an object"),
            Self::Json(raw) => f.write_str(raw.get()),
            _ => write!(f, "{:?}", self.source()),
        }
    }
}

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = InputError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let source = self.source();
        match source.as_bytes().first() {
            _ if let Some(text) = self.text() => visitor.visit_string(text),
            _ if let Ok(number) = source.parse() => visitor.visit_u64(number),
            _ if let Ok(number) = source.parse() => visitor.visit_i64(number),
            _ if let Ok(number) = source.parse() => visitor.visit_f64(number),
            _ if let Ok(boolean) = source.parse() => visitor.visit_bool(boolean),
            Some(b'[') => self.deserialize_seq(visitor),
            Some(b'{') => self.deserialize_map(visitor),
            Some(b'"') => Err(self.must_be("valid Unicode")),
            _ => visitor.visit_unit(),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(
            self.source().to_ascii_lowercase().parse().map_err(|_| self.must_be("true or false"))?,
        )
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i32(self.integer(i32::MIN, i32::MAX)?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u32(self.integer(0, u32::MAX)?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u64(self.integer(0, u64::MAX)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// This is how serde_json asks for a value unparsed.
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        match self {
            Self::Json(raw) => raw.deserialize_newtype_struct(name, visitor).map_err(InputError::custom),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let items: Vec<&RawValue> = self.json().ok_or_else(|| self.must_be("a list"))?;
        visitor.visit_seq(Items(items.into_iter().enumerate()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Entries { rest: self.fields()?.into_iter(), current: None })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let mut fields = self.fields()?;
        // A name that is not known stays, so that a misspelling is refused even if it is null.
        let is_setting = |name: &str| known.contains(&name) && !VERBATIM_FIELDS.contains(&name);
        fields.retain(|(name, value)| !(value.is_null() && is_setting(name)));
        visitor.visit_map(Entries { rest: fields.into_iter(), current: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let choice = self.text().ok_or_else(|| self.must_be(format_args!("one of {}", list(choices))))?;
        visitor.visit_enum(StrDeserializer::new(&choice))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i64 u8 u16 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

struct Items<'de>(std::iter::Enumerate<std::vec::IntoIter<&'de RawValue>>);

impl<'de> SeqAccess<'de> for Items<'de> {
    type Error = InputError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Value::Json(item)).map(Some).map_err(|error| error.at_index(index))
    }
}

struct Entries<'de> {
    rest: std::vec::IntoIter<(String, Value<'de>)>,
    /// The entry whose name has been read, and whose value has not.
    current: Option<(String, Value<'de>)>,
}

impl<'de> MapAccess<'de> for Entries<'de> {
    type Error = InputError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.current = self.rest.next();
        let Some((name, _)) = &self.current else { return Ok(None) };
        seed.deserialize(StrDeserializer::<InputError>::new(name))
            .map(Some)
            .map_err(|error| error.in_field(name))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let (name, value) = self.current.take().expect("serde reads a name before its value");
        seed.deserialize(value).map_err(|error| error.in_field(&name))
    }
}
