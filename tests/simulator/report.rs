//! Runs many seeds, and adds up what happened in them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use strum::IntoEnumIterator;

use crate::faults::Fault;
use crate::run::{self, Outcome};
use crate::trace::Milestone;

#[derive(Default)]
pub struct Report {
    pub seeds: u64,
    failures: u64,
    /// The failed run with the lowest seed, unless the runs go on after a failure.
    first_failure: Option<Outcome>,
    faults: BTreeMap<Fault, u64>,
    milestones: BTreeMap<Milestone, u64>,
    simulated_time: Duration,
    cpu_time: Duration,
}

impl Report {
    /// Runs the seeds in order, on all cores. The runs end early once `is_enough` is true of the report so far.
    pub fn of(seeds: Range<u64>, keeps_going: bool, is_enough: fn(&Self) -> bool) -> Self {
        let seeds = Mutex::new(seeds);
        let report = Mutex::new(Self::default());
        let lock_report = || report.lock().expect("no holder panics");
        let is_over = |report: &Self| report.first_failure.is_some() || is_enough(report);
        let next_seed = || seeds.lock().expect("no holder panics").next();
        std::thread::scope(|threads| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
                threads.spawn(|| {
                    while let Some(seed) = next_seed().filter(|_| !is_over(&lock_report())) {
                        let outcome = run::apart(seed);
                        lock_report().add(outcome, keeps_going);
                    }
                });
            }
        });
        report.into_inner().expect("no holder panics")
    }

    fn add(&mut self, outcome: Outcome, keeps_going: bool) {
        self.seeds += 1;
        self.simulated_time += outcome.simulated_time;
        self.cpu_time += outcome.cpu_time;
        outcome
            .trace
            .faults
            .iter()
            .for_each(|(fault, count)| *self.faults.entry(*fault).or_default() += count);
        outcome
            .trace
            .milestones
            .iter()
            .for_each(|(it, count)| *self.milestones.entry(*it).or_default() += count);
        let Some(breach) = &outcome.trace.breach else { return };
        self.failures += 1;
        if keeps_going {
            crate::process::print(format_args!("Seed {} {breach}", outcome.seed));
        } else if self.first_failure.as_ref().is_none_or(|first| outcome.seed < first.seed) {
            self.first_failure = Some(outcome);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub fn has_reached_everything(&self) -> bool {
        Milestone::iter().all(|milestone| self.milestones.contains_key(&milestone))
            && Fault::iter().all(|fault| self.faults.contains_key(&fault))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(failure) = &self.first_failure {
            return write!(f, "{failure}\nTo replay it: scripts/simulate --seed {} --verbose", failure.seed);
        }
        writeln!(f, "Faults:")?;
        for fault in Fault::iter() {
            writeln!(f, "{:>10}  {fault}", self.faults.get(&fault).unwrap_or(&0))?;
        }
        writeln!(f, "Milestones:")?;
        for milestone in Milestone::iter() {
            writeln!(f, "{:>10}  {milestone}", self.milestones.get(&milestone).unwrap_or(&0))?;
        }
        let (simulated, cpu) = (self.simulated_time.as_secs_f64(), self.cpu_time.as_secs_f64());
        let faults: u64 = self.faults.values().sum();
        writeln!(
            f,
            "{simulated:.0} simulated seconds took {cpu:.0} s of CPU, which is {:.0} to 1.",
            simulated / cpu
        )?;
        write!(f, "{} of {} seeds failed, with {faults} faults in all.", self.failures, self.seeds)
    }
}
