//! Parses a path in the ways that apps do, so that no spelling of a path can bypass its route.

use std::borrow::Cow;

use percent_encoding::percent_decode;

pub type Segment<'a> = Cow<'a, [u8]>;

/// Returns Ringway's own reading of a path. It splits on `/`, drops `;` parameters, decodes each segment once, and
/// resolves empty and dot segments. For example, `/x/..//c%61rts;v=1/7` gives `carts` and `7`.
pub fn segments(path: &str) -> Vec<Segment<'_>> {
    let decoded =
        split(path.as_bytes()).map(without_parameters).map(|segment| percent_decode(segment).into());
    resolve(decoded, Dots::AfterEmpties)
}

/// Whether every server reads the path alike, because it has no `%`, `;`, `\`, `//` or `/.`.
pub fn is_plain(path: &str) -> bool {
    let is_odd = |pair: &[u8]| {
        matches!(pair, [_, b'%' | b';' | b'\\'] | [b'%' | b';' | b'\\', _] | [b'/', b'.' | b'/'])
    };
    !path.as_bytes().windows(2).any(is_odd)
}

/// Like [`segments`], but reads `%2F` as `/`, as some apps do. Returns `None` if the path has no `%2F`.
pub fn segments_with_slashes_decoded(path: &str) -> Option<Vec<Segment<'_>>> {
    let has_one = path.as_bytes().windows(3).any(|escape| escape.eq_ignore_ascii_case(b"%2f"));
    has_one.then(|| {
        let path = path.replace("%2F", "/").replace("%2f", "/");
        segments(&path).into_iter().map(|segment| Cow::Owned(segment.into_owned())).collect()
    })
}

/// Whether `is_forbidden` holds for any way in which a server or framework is known to read the path. A plain path
/// has only one reading, so this returns false for it without calling `is_forbidden`.
pub fn any_reading(path: &str, is_forbidden: impl Fn(&[Segment<'_>]) -> bool) -> bool {
    if is_plain(path) {
        return false;
    }
    (0..16).any(|choices: u8| {
        let [decodes_first, turns_backslashes, drops_parameters, skips_host] =
            [1, 2, 4, 8].map(|bit| choices & bit != 0);
        let mut bytes: Vec<u8> =
            if decodes_first { percent_decode(path.as_bytes()).collect() } else { path.into() };
        if turns_backslashes {
            bytes.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
        }
        // A URL parser reads `//host/path` as a host and a path.
        let host =
            (skips_host && bytes.starts_with(b"//")).then(|| split(&bytes).position(|part| !part.is_empty()));
        [Dots::AfterEmpties, Dots::BeforeEmpties, Dots::Kept].into_iter().any(|dots| {
            let parts = split(&bytes).skip(host.flatten().map_or(0, |host| host + 1));
            let parts = parts.map(|part| if drops_parameters { without_parameters(part) } else { part });
            let parts =
                parts.map(|part| if decodes_first { part.into() } else { percent_decode(part).into() });
            is_forbidden(&resolve(parts, dots))
        })
    })
}

/// Whether any reading has a `..` segment, even by a server that decodes twice.
pub fn has_parent_segment(path: &str) -> bool {
    let climbs =
        |path: &str| any_reading(path, |segments| segments.iter().any(|segment| **segment == *b".."));
    climbs(path) || climbs(&percent_decode(path.as_bytes()).decode_utf8_lossy())
}

/// When `.` and `..` are resolved. In `/a//../b`, that decides whether `..` undoes `a`.
#[derive(Clone, Copy, PartialEq)]
enum Dots {
    /// Empty segments are dropped first, which gives `/b`.
    AfterEmpties,
    /// Dot segments are resolved first, so `..` removes the empty segment, which gives `/a/b`.
    BeforeEmpties,
    /// Dot segments are not resolved, which gives `/a/../b`.
    Kept,
}

fn resolve<'a>(parts: impl Iterator<Item = Segment<'a>>, dots: Dots) -> Vec<Segment<'a>> {
    let mut segments = Vec::new();
    for part in parts {
        match &*part {
            b"" if dots != Dots::BeforeEmpties => {}
            b"." if dots != Dots::Kept => {}
            b".." if dots != Dots::Kept => drop(segments.pop()),
            _ => segments.push(part),
        }
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

fn split(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.split(|byte| *byte == b';').next().unwrap_or(segment)
}
