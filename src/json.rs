//! Helpers for users' JSON: a type that carries their data byte for byte, and lenient deserializers for fields.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

/// A JSON value that is kept exactly as it was written. The bytes are always valid JSON.
///
/// The value is serialized as itself in JSON, and as a byte string in a binary format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawJson(Bytes);

impl RawJson {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::to_vec(value).expect("the value is plain data").into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<RawJson> for Bytes {
    fn from(json: RawJson) -> Self {
        json.0
    }
}

impl std::fmt::Display for RawJson {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl Default for RawJson {
    fn default() -> Self {
        Self(Bytes::from_static(b"null"))
    }
}

impl std::str::FromStr for RawJson {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

impl Serialize for RawJson {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if !output.is_human_readable() {
            return output.serialize_bytes(&self.0);
        }
        serde_json::from_slice::<&RawValue>(&self.0).map_err(ser::Error::custom)?.serialize(output)
    }
}

impl<'de> Deserialize<'de> for RawJson {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return Bytes::deserialize(input).map(Self);
        }
        Ok(Self(Box::<str>::from(Box::<RawValue>::deserialize(input)?).into_boxed_bytes().into()))
    }
}

/// An object's fields in their original order, with unparsed values. Unlike a map, the list keeps repeated names.
pub struct Fields<'a>(pub Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Fields<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Fields)
            }
        }
        input.deserialize_map(Visitor)
    }
}

/// Reads a key or an id. A whole number is read as its digits, so `7` and `"7"` are the same key.
pub fn text_or_integer<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    struct Visitor;

    impl de::Visitor<'_> for Visitor {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string or a whole number")
        }

        fn visit_str<E>(self, text: &str) -> Result<String, E> {
            Ok(text.into())
        }

        fn visit_u64<E>(self, number: u64) -> Result<String, E> {
            Ok(number.to_string())
        }

        fn visit_i64<E>(self, number: i64) -> Result<String, E> {
            Ok(number.to_string())
        }
    }
    input.deserialize_any(Visitor)
}

pub fn optional_text_or_integer<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Text(#[serde(deserialize_with = "text_or_integer")] String);

    Ok(Option::deserialize(input)?.map(|Text(text)| text))
}

/// Truncates users' text to a length that is suitable to store and to show.
pub fn excerpt(text: &str) -> String {
    const MAX_SIZE: usize = 1000;
    let kept = &text[..text.floor_char_boundary(MAX_SIZE)];
    if kept.len() < text.len() { format!("{kept}…") } else { kept.trim().into() }
}
