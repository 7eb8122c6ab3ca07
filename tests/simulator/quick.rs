//! The tests that `cargo test` runs.

use std::collections::BTreeSet;
use std::ops::Range;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};

use crate::report::Report;
use crate::run;

/// The quick set is the shortest start of this range that reaches every milestone and every kind of fault. Any change to
/// the source changes what a seed does, so a list of chosen seeds would not stay complete.
const QUICK_SEEDS: Range<u64> = 0..150;
const MIN_QUICK_SEEDS: u64 = 20;
const REPLAYED_SEEDS: [u64; 3] = [1, 2, 3];

pub fn run_tests() -> ExitCode {
    let tests = vec![
        Trial::test("the_quick_seeds_keep_every_promise_and_reach_every_milestone", quick_seeds),
        Trial::test("one_seed_gives_one_digest", same_digest),
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}

fn quick_seeds() -> Result<(), Failed> {
    let report = Report::of(QUICK_SEEDS, false, |report| {
        report.seeds >= MIN_QUICK_SEEDS && report.has_reached_everything()
    });
    if report.has_failed() || !report.has_reached_everything() { Err(report.into()) } else { Ok(()) }
}

fn same_digest() -> Result<(), Failed> {
    let digests = || REPLAYED_SEEDS.map(|seed| run::apart(seed).digest);
    let (first, again) = (digests(), digests());
    if first == again && BTreeSet::from(first).len() == first.len() {
        return Ok(());
    }
    Err(format!("the seeds {REPLAYED_SEEDS:?} gave {first:x?}, and then {again:x?}").into())
}
