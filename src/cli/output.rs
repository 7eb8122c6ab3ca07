//! What commands print for people, and read from them.

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::json::Verbatim;
use crate::process::print;

const MAX_CELL: usize = 100;

pub fn print_table<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) {
    let fit = |cell: String| match plain(&cell) {
        cell if cell.chars().count() > MAX_CELL => cell.chars().take(MAX_CELL - 1).chain(['…']).collect(),
        cell => cell,
    };
    let rows: Vec<[String; COLUMNS]> =
        [heading.map(String::from)].into_iter().chain(rows).map(|row| row.map(fit)).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        print(line.trim_end());
    }
}

/// Users' text, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Counts bytes on standard error, if that is a terminal.
pub fn progress(doing: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg}: {bytes}, {bytes_per_sec}")
        .expect("the template is valid");
    let bar = ProgressBar::new_spinner()
        .with_style(style)
        .with_message(doing)
        .with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// JSON as given, or from `@FILE`, or with `-` from standard input.
pub fn read_json(argument: &str) -> Result<Verbatim> {
    let mut text = argument.to_owned();
    if argument == "-" {
        text.clear();
        std::io::stdin().read_to_string(&mut text)?;
    } else if let Some(path) = argument.strip_prefix('@') {
        text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    }
    text.trim_start_matches('\u{feff}')
        .parse()
        .context("this is not JSON; text needs quotes of its own, as in '\"hello\"'")
}
