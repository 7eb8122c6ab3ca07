//! Durations, times and sizes. Users read and write them as text, and the store keeps them as numbers.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

use crate::json::text_or_integer;
use crate::problem::{Code, Problem};

/// A duration with its unit, up to ten years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(as = Duration, value_type = String, example = "5s")]
// The number is in milliseconds.
pub struct Span(pub u64);

/// A wall-clock time in the format of RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(as = Time, value_type = String, format = DateTime, example = "2027-01-01T09:30:00.250Z")]
// The number is in milliseconds since the Unix epoch.
pub struct Timestamp(pub u64);

impl Span {
    pub const MAX: Self = Self::seconds(3660 * 86_400);

    pub const fn seconds(count: u64) -> Self {
        Self(count * 1000)
    }

    pub fn duration(self) -> Duration {
        Duration::from_millis(self.0)
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.as_micros().div_ceil(1000) as u64)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        check_unit(text)?;
        let duration = humantime::parse_duration(text).map_err(|_| {
            format!("{text:?} is not a duration; write a number and its unit, as in \"250ms\" or \"5s\"")
        })?;
        if duration > Self::MAX.duration() {
            return Err(format!("{text:?} is longer than ten years, which is the limit for a duration"));
        }
        Ok(duration.into())
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.duration()).fmt(f)
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed =
            text.parse::<jiff::Timestamp>().map(|time| Self(time.as_millisecond().max(0).cast_unsigned()));
        parsed.map_err(|_| format!("{text:?} is not a time; write it as \"2027-01-01T09:30:00Z\""))
    }
}

impl Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(self.0)).fmt(f)
    }
}

/// Refuses the unit `M`, which people write for minutes but the parser reads as months.
pub fn check_unit(duration: &str) -> Result<(), String> {
    if !duration.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M")
        || !duration.starts_with(char::is_numeric)
    {
        return Ok(());
    }
    let [minutes, months] = ["m", "months"].map(|unit| duration.replace('M', unit));
    Err(format!("{duration:?} could mean minutes or months; write {minutes:?} or {months:?}"))
}

/// Reads a number of bytes, or a size such as `"1GiB"`.
pub fn byte_count<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    struct Visitor;

    impl de::Visitor<'_> for Visitor {
        type Value = u64;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a whole number of bytes, or a size such as \"1GiB\"")
        }

        fn visit_u64<E>(self, count: u64) -> Result<u64, E> {
            Ok(count)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
            let size = text.trim().parse::<ByteSize>();
            size.map(|size| size.0).map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
        }
    }
    input.deserialize_any(Visitor)
}

/// Checks that a user's `field` is within the inclusive range.
pub fn check_range<T: PartialOrd + Display>(field: &str, value: T, min: T, max: T) -> Result<(), Problem> {
    if min <= value && value <= max {
        return Ok(());
    }
    Err(Code::BadRequest.because(format!("`{field}` must be from {min} to {max}, and is {value}")))
}

/// Serializes a type as text in a human-readable format, and as its number of milliseconds in a binary format.
macro_rules! text_for_users {
    ($($type:ty),+) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                if output.is_human_readable() { output.collect_str(self) } else { output.serialize_u64(self.0) }
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                if input.is_human_readable() {
                    // A bare number is read as text, so that the error from `FromStr` explains how to write the
                    // value.
                    text_or_integer(input)?.parse().map_err(de::Error::custom)
                } else {
                    u64::deserialize(input).map(Self)
                }
            }
        }
    )+};
}
text_for_users!(Span, Timestamp);
