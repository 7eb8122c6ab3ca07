//! What is wrong with a field, in Ringway's words.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

#[derive(Debug, thiserror::Error)]
#[error("`{}`{complaint}", path.trim_start_matches('.'))]
pub struct InputError {
    /// Such as `.events[3].key`. It grows at the front as the error passes up through the enclosing values.
    path: String,
    /// The rest of a sentence that begins with the field's name.
    complaint: String,
}

impl InputError {
    fn new(complaint: String) -> Self {
        Self { path: String::new(), complaint }
    }

    pub fn must_be(expected: impl Display, found: impl Display) -> Self {
        Self::new(format!(" must be {expected}, and is {found}"))
    }

    pub fn in_field(self, name: &str) -> Self {
        Self { path: format!(".{name}{}", self.path), ..self }
    }

    pub fn at_index(self, index: usize) -> Self {
        Self { path: format!("[{index}]{}", self.path), ..self }
    }
}

impl de::Error for InputError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(format!(": {message}"))
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::must_be(expected, Found(found))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::must_be(expected, Found(found))
    }

    fn unknown_variant(found: &str, choices: &'static [&'static str]) -> Self {
        Self::must_be(format_args!("one of {}", list(choices)), format_args!("{found:?}"))
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> Self {
        Self::new(match known {
            [] => " is not known; this call takes nothing here".into(),
            _ => format!(" is not known; choose from {}", list(known)),
        })
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new(" is missing".into()).in_field(name)
    }

    fn duplicate_field(name: &'static str) -> Self {
        Self::new(" is given twice".into()).in_field(name)
    }
}

pub fn list(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

struct Found<'a>(Unexpected<'a>);

impl Display for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Unexpected::Bool(value) => value.fmt(f),
            Unexpected::Unsigned(number) => number.fmt(f),
            Unexpected::Signed(number) => number.fmt(f),
            Unexpected::Float(number) => write!(f, "{number:?}"),
            Unexpected::Str(text) => write!(f, "{text:?}"),
            Unexpected::Seq => f.write_str("a list"),
            Unexpected::Map => f.write_str("an object"),
            _ => f.write_str("null"),
        }
    }
}
