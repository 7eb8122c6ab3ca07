//! Tests gossip under loss, delay, partitions, pauses and restarts.
//!
//! Each scenario runs with several random seeds. `SEED=7` replays one seed, and `SEEDS=1000` tries the first
//! thousand.

mod damping;
mod failures;
mod identity;
mod sim;

use std::time::Duration;

use sim::Sim;

fn from_each_seed(scenario: impl Fn(&mut Sim)) {
    let number =
        |variable| std::env::var(variable).ok().map(|text: String| text.parse::<u64>().expect("a number"));
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(8), |seed| seed..seed + 1);
    seeds.for_each(|seed| scenario(&mut Sim::new(seed)));
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn one_seed_gives_one_run() {
    let run = |seed| {
        let mut sim = Sim::new(seed);
        sim.loss = 0.1;
        sim.grow(6);
        sim.crash(2);
        (sim.converge(), sim.bytes_sent, sim.declared_faulty.clone())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}
