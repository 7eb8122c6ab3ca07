//! Simulates clusters of 10, 100 and 1,000 members for ten minutes each, with 1% loss.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/gossip/sim.rs"]
mod sim;

use std::process::ExitCode;
use std::time::Duration;

const STEADY: Duration = Duration::from_secs(600);

fn main() -> ExitCode {
    println!(
        "| members | all join, until all agree | one crashes, until all agree | sent per member | wrongly declared faulty |"
    );
    println!("| --- | --- | --- | --- | --- |");
    let mut mistakes = 0;
    for members in [10, 100, 1000] {
        let mut sim = sim::Sim::new(1);
        sim.loss = 0.01;
        let joined = sim.grow(members).as_secs_f64();
        sim.bytes_sent = 0;
        sim.run_for(STEADY);
        let rate = sim.bytes_sent / members / STEADY.as_secs() as usize;
        sim.crash(1);
        let wrong_before_crash = sim.declared_faulty.len();
        let noticed = sim.converge().as_secs_f64();
        let wrong_after_crash = sim.declared_faulty[wrong_before_crash..]
            .iter()
            .filter(|(_, name)| name.as_str() != "n1")
            .count();
        let wrong = wrong_before_crash + wrong_after_crash;
        println!("| {members} | {joined:.1} s | {noticed:.1} s | {rate} B/s | {wrong} |");
        mistakes += wrong;
    }
    if mistakes == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
