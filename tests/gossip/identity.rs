//! Tests joins, restarts and name conflicts.

use ringway::gossip::swim::Input;
use ringway::gossip::{AppHealth, Profile, State};

use crate::{from_each_seed, secs};

#[test]
fn nodes_start_in_any_order_with_seeds_that_are_down_or_themselves() {
    from_each_seed(|sim| {
        let never_started = sim.add(&[]);
        let seed = sim.add(&[never_started, 1]);
        let mut waiting: Vec<_> =
            (2..7).map(|id| sim.add(&[never_started, seed, id])).chain([seed]).collect();
        while !waiting.is_empty() {
            let next = waiting.swap_remove(sim.random(waiting.len()));
            sim.start(next);
            sim.run_for(secs(2));
        }
        assert!(sim.converge() < secs(2));
    });
}

#[test]
fn two_halves_that_share_a_late_seed_become_one() {
    from_each_seed(|sim| {
        let late = sim.add(&[]);
        for half in [1, 3] {
            for _ in 0..2 {
                let id = sim.add(&[late, half]);
                sim.start(id);
            }
        }
        sim.run_for(secs(10));
        assert_eq!((sim.state(1, 2), sim.state(1, 3)), (Some(State::Alive), None));
        sim.start(late);
        sim.converge();
    });
}

#[test]
fn all_nodes_restart_on_new_addresses() {
    from_each_seed(|sim| {
        sim.grow(5);
        for id in 0..5 {
            sim.crash(id);
            sim.nodes[id].address = sim.new_address();
            // The seeds' DNS name now gives the new address.
            let seeds: Vec<_> = sim.nodes.iter().map(|node| node.address).collect();
            sim.nodes.iter_mut().for_each(|node| node.seeds.clone_from(&seeds));
            sim.start(id);
            let gap = sim.random(3) as u64;
            sim.run_for(secs(gap));
        }
        sim.converge();
        assert!(sim.nodes.iter().all(|node| !node.was_refused));
    });
}

/// A process starts at incarnation 0 and never reads the wall clock, so a wrong clock cannot keep it from
/// rejoining.
#[test]
fn a_restarted_node_overrides_its_previous_record() {
    for downtime in [0, 1, 10] {
        from_each_seed(|sim| {
            sim.grow(4);
            for app in [AppHealth::Unhealthy, AppHealth::Healthy].repeat(50) {
                sim.feed(2, Input::SetProfile(Profile { app, ..sim.swim(2).me().profile.clone() }));
            }
            sim.converge();
            sim.crash(2);
            sim.run_for(secs(downtime));
            sim.start(2);
            assert!(sim.converge() < secs(2));
            assert!(sim.swim(2).me().incarnation > 100);
        });
    }
}

#[test]
fn a_restarted_node_with_no_seeds_is_found_again() {
    from_each_seed(|sim| {
        sim.grow(4);
        sim.crash(2);
        sim.converge();
        sim.nodes[2].seeds.clear();
        sim.start(2);
        sim.converge();
    });
}

#[test]
fn a_second_node_with_a_taken_name_is_refused_and_never_gets_the_name() {
    for seed in [0, 1] {
        from_each_seed(|sim| {
            sim.grow(3);
            let holder = sim.swim(1).me().clone();
            let namesake = sim.add(&[seed]);
            sim.nodes[namesake].name = holder.name.clone();
            sim.start(namesake);
            sim.run_until("refusal", |sim| {
                assert!((0..3).all(|id| sim.swim(id).member(&holder.name) == Some(&holder)));
                sim.nodes[namesake].was_refused
            });
            sim.run_for(secs(10));
            assert!(sim.has_converged() && *sim.swim(1).me() == holder);
        });
    }
}

#[test]
fn a_name_taken_during_a_partition_goes_back_to_the_older_process() {
    from_each_seed(|sim| {
        sim.grow(4);
        let namesake = sim.add(&[0]);
        sim.nodes[namesake].name = sim.nodes[3].name.clone();
        sim.partition(&[0, 1, namesake], &[2, 3]);
        sim.start(namesake);
        sim.run_for(secs(30));
        sim.heal();
        sim.converge();
        assert!(sim.nodes[namesake].was_refused && !sim.nodes[3].was_refused);
    });
}

#[test]
fn a_stranger_at_a_dead_members_address_is_not_that_member() {
    from_each_seed(|sim| {
        sim.grow(4);
        let stranger = sim.add(&[]);
        sim.nodes[stranger].address = sim.nodes[3].address;
        sim.crash(3);
        sim.start(stranger);
        sim.run_for(secs(60));
        assert!(
            (0..3).all(|id| sim.state(id, 3) == Some(State::Faulty) && sim.state(id, stranger).is_none())
        );
        assert_eq!(sim.swim(stranger).members().count(), 1);
    });
}

#[test]
fn a_process_that_resumes_after_a_freeze_yields_to_its_replacement() {
    from_each_seed(|sim| {
        sim.grow(3);
        sim.run_for(secs(60));
        sim.pause(2, secs(15));
        sim.run_for(secs(5));
        let replacement = sim.add(&[0]);
        sim.nodes[replacement].name = sim.nodes[2].name.clone();
        sim.start(replacement);
        sim.converge();
        assert!(sim.nodes[2].was_refused && !sim.nodes[replacement].was_refused);
    });
}
