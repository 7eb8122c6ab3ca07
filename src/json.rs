//! Users' own JSON, which Ringway carries byte for byte and never takes apart.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_json::value::RawValue;

/// Always valid JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verbatim(Bytes);

impl Verbatim {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::to_vec(value).expect("it is plain data").into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<Verbatim> for Bytes {
    fn from(json: Verbatim) -> Self {
        json.0
    }
}

impl std::fmt::Display for Verbatim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl Default for Verbatim {
    fn default() -> Self {
        Self(Bytes::from_static(b"null"))
    }
}

impl std::str::FromStr for Verbatim {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

impl Serialize for Verbatim {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if !output.is_human_readable() {
            return output.serialize_bytes(&self.0);
        }
        serde_json::from_slice::<&RawValue>(&self.0).map_err(ser::Error::custom)?.serialize(output)
    }
}

impl<'de> Deserialize<'de> for Verbatim {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return Bytes::deserialize(input).map(Self);
        }
        Ok(Self(Box::<str>::from(Box::<RawValue>::deserialize(input)?).into_boxed_bytes().into()))
    }
}

/// Users' text, cut to a length that is fit to keep and to show.
pub fn excerpt(text: &str) -> String {
    const MAX_SIZE: usize = 1000;
    let kept = &text[..text.floor_char_boundary(MAX_SIZE)];
    if kept.len() < text.len() { format!("{kept}…") } else { kept.trim().into() }
}
