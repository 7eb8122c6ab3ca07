//! Fuzzes the parser that `PARSER` names. One binary serves all, since each takes minutes to link.

#![no_main]

use std::sync::LazyLock;

use ringway::fuzz::PARSERS;

static PARSE: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("PARSER").unwrap_or_default();
    let found = PARSERS.iter().find(|(name, _)| *name == wanted);
    found.unwrap_or_else(|| panic!("set PARSER to one of {:?}", PARSERS.map(|(name, _)| name))).1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSE(bytes));
