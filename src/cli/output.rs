//! Helpers that format the commands' output for people, and read JSON arguments.

use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::json::RawJson;
use crate::process::print;

/// The maximum width of a table cell, in characters. Longer text is truncated.
const MAX_CELL_WIDTH: usize = 100;

pub fn print_table<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) {
    let fit = |cell: String| match printable(&cell) {
        cell if cell.chars().count() > MAX_CELL_WIDTH => {
            cell.chars().take(MAX_CELL_WIDTH - 1).chain(['…']).collect()
        }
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

/// Escapes the control characters in text that came from users, so that a terminal does not act on them.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Returns a spinner that shows a byte count on standard error, if standard error is a terminal.
pub fn progress(message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg}: {bytes}, {bytes_per_sec}")
        .expect("the template is valid");
    let bar = ProgressBar::new_spinner()
        .with_style(style)
        .with_message(message)
        .with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// Reads a JSON argument, which is the JSON itself, `@FILE` for a file, or `-` for standard input.
pub fn read_json(argument: &str) -> Result<RawJson> {
    let mut text = argument.to_owned();
    if argument == "-" {
        text.clear();
        std::io::stdin().read_to_string(&mut text)?;
    } else if let Some(path) = argument.strip_prefix('@') {
        text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    }
    text.trim_start_matches('\u{feff}')
        .parse()
        .context("the input is not JSON; a JSON string needs its own quotes, as in '\"hello\"'")
}
