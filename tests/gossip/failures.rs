//! Tests which members are declared faulty, and how the cluster converges after a fault.

use std::time::Duration;

use ringway::gossip::swim::Input;
use ringway::gossip::{Body, Packet, State};

use crate::{from_each_seed, secs};

#[test]
fn a_crash_is_noticed_by_all_within_seconds() {
    for size in [2, 3, 5, 20] {
        from_each_seed(|sim| {
            sim.grow(size);
            sim.crash(1);
            assert!(sim.converge() < secs(7));
            assert!(sim.declared_faulty.iter().all(|(_, name)| name.as_str() == "n1"));
        });
    }
}

#[test]
fn a_broken_link_prompts_a_probe_at_once() {
    from_each_seed(|sim| {
        sim.grow(30);
        sim.crash(7);
        sim.feed(0, Input::ProbeNow(sim.nodes[7].name.clone()));
        assert!(
            sim.run_until("suspicion", |sim| sim.state(0, 7) == Some(State::Suspect))
                <= sim.tuning.probe_interval
        );
    });
}

#[test]
fn a_graceful_leave_needs_no_suspicion() {
    from_each_seed(|sim| {
        sim.grow(25);
        sim.feed(3, Input::Leave);
        sim.crash(3);
        assert!(sim.converge() < secs(1));
        assert!(sim.running().all(|id| sim.state(id, 3) == Some(State::Left)));
        assert_eq!(sim.declared_faulty, []);
    });
}

#[test]
fn loss_and_delay_evict_nobody() {
    from_each_seed(|sim| {
        sim.loss = 0.1;
        sim.delay = Duration::from_millis(5)..Duration::from_millis(80);
        sim.grow(12);
        sim.run_for(secs(120));
        assert_eq!(sim.declared_faulty, []);
    });
}

#[test]
fn a_suspect_refutes_and_keeps_its_keys() {
    from_each_seed(|sim| {
        sim.grow(5);
        sim.pause(4, Duration::from_millis(1400));
        sim.feed(0, Input::ProbeNow(sim.nodes[4].name.clone()));
        sim.run_until("suspicion", |sim| sim.state(0, 4) == Some(State::Suspect));
        assert!(sim.swim(0).member(&sim.nodes[4].name).unwrap().is_ready());
        sim.converge();
        assert_eq!(sim.declared_faulty, []);
    });
}

#[test]
fn an_unconfirmed_suspicion_lasts_longer() {
    let time_until_faulty = |sim: &mut crate::Sim, crashed: &[usize]| {
        sim.grow(5);
        crashed.iter().for_each(|id| sim.crash(*id));
        sim.run_until("suspicion", |sim| sim.state(0, 4) == Some(State::Suspect));
        sim.run_until("the member is faulty", |sim| sim.state(0, 4) == Some(State::Faulty))
    };
    from_each_seed(|sim| assert!(time_until_faulty(sim, &[4]) < secs(5)));
    from_each_seed(|sim| assert!(time_until_faulty(sim, &[1, 2, 3, 4]) > secs(8)));
}

#[test]
fn others_vouch_for_a_member_behind_a_one_way_link() {
    from_each_seed(|sim| {
        sim.grow(5);
        sim.cut_one_way(&[1], &[2]);
        sim.partition(&[3], &[4]);
        let before = sim.swim(2).me().incarnation;
        sim.run_for(secs(60));
        assert_eq!(sim.declared_faulty, []);
        assert_eq!(sim.swim(2).me().incarnation, before, "the member was not even suspected");
    });
}

#[test]
fn an_overloaded_node_probes_more_slowly_and_gets_nobody_evicted() {
    for lag in [600, 1500, 6000, 20_000] {
        from_each_seed(|sim| {
            sim.grow(6);
            sim.nodes[5].lag = Duration::from_millis(lag);
            sim.run_until("a longer probe interval", |sim| {
                sim.swim(5).probe_interval() > sim.tuning.probe_interval
            });
            sim.run_for(secs(60));
            sim.nodes[5].lag = Duration::ZERO;
            sim.run_for(secs(20));
            sim.converge();
            assert!(
                sim.declared_faulty.iter().all(|(observer, name)| *observer == 5 || name.as_str() == "n5"),
                "{:?}",
                sim.declared_faulty
            );
        });
    }
}

#[test]
fn a_node_that_keeps_stalling_evicts_nobody() {
    from_each_seed(|sim| {
        sim.grow(5);
        for _ in 0..20 {
            let stall = Duration::from_millis(sim.random(12_000) as u64);
            sim.pause(0, stall);
            sim.run_for(stall + Duration::from_millis(100));
        }
        sim.converge();
        assert!(
            sim.declared_faulty.iter().all(|(_, name)| name.as_str() == "n0"),
            "{:?}",
            sim.declared_faulty
        );
    });
}

#[test]
fn a_deaf_node_gets_nobody_evicted() {
    from_each_seed(|sim| {
        sim.grow(5);
        sim.cut_one_way(&[0, 1, 2, 3], &[4]);
        sim.run_for(secs(90));
        sim.heal();
        sim.converge();
        assert!(
            sim.declared_faulty.iter().all(|(observer, name)| *observer == 4 || name.as_str() == "n4"),
            "{:?}",
            sim.declared_faulty
        );
    });
}

#[test]
fn with_udp_blocked_tcp_holds_the_cluster_together() {
    from_each_seed(|sim| {
        for _ in 0..5 {
            let id = sim.add(&[0]);
            sim.nodes[id].blocks_udp = true;
            sim.start(id);
        }
        sim.converge();
        sim.run_for(secs(60));
        assert_eq!(sim.declared_faulty, []);
        assert!(sim.nodes.iter().all(|node| node.udp_warnings > 0));
        sim.crash(2);
        sim.converge();
    });
}

#[test]
fn a_partition_of_any_length_heals_even_with_no_seed_left() {
    for length in [3, 8, 30, 200] {
        from_each_seed(|sim| {
            sim.tuning.forget_after = secs(60);
            sim.grow(7);
            sim.crash(0);
            sim.partition(&[1, 2, 3, 4], &[5, 6]);
            sim.run_for(secs(length));
            assert_eq!(sim.state(1, 5).is_none(), length == 200, "forgotten only after the longest");
            sim.heal();
            sim.converge();
            let is_across = |(observer, name): &(usize, ringway::config::Name)| {
                (*observer >= 5) != (name.as_str() >= "n5")
            };
            assert!(
                sim.declared_faulty.iter().filter(|(_, name)| name.as_str() != "n0").all(is_across),
                "{:?}",
                sim.declared_faulty
            );
        });
    }
}

#[test]
fn the_dead_are_forgotten_and_an_old_packet_does_not_bring_them_back() {
    from_each_seed(|sim| {
        sim.tuning.forget_after = secs(60);
        sim.grow(4);
        let updates = vec![sim.swim(3).me().clone().into()];
        let stale =
            Packet { from: sim.swim(1).me().contact(), checksum: 0, store: 0, body: Body::Gossip, updates };
        sim.crash(3);
        sim.converge();
        sim.run_for(secs(30));
        let newcomer = sim.add(&[0]);
        sim.start(newcomer);
        sim.converge();
        assert_eq!(sim.state(newcomer, 3), Some(State::Faulty));
        assert!(
            sim.run_until("forgetting", |sim| sim.running().all(|id| sim.state(id, 3).is_none())) < secs(35)
        );

        sim.feed(0, Input::Datagram(stale));
        assert_eq!(sim.state(0, 3), None);
    });
}

#[test]
fn a_node_that_slept_through_a_death_does_not_bring_the_dead_back() {
    from_each_seed(|sim| {
        sim.tuning.forget_after = secs(30);
        sim.grow(4);
        sim.pause(2, secs(90));
        sim.crash(3);
        sim.run_for(secs(80));
        let newcomer = sim.add(&[0, 2]);
        sim.start(newcomer);
        for _ in 0..600 {
            sim.run_for(Duration::from_millis(50));
            assert!([0, 1, newcomer].iter().all(|id| sim.state(*id, 3).is_none()));
        }
        assert!(sim.has_converged());
    });
}

#[test]
fn after_any_mix_of_faults_the_cluster_converges() {
    from_each_seed(|sim| {
        sim.loss = 0.05;
        sim.tuning.forget_after = secs(20);
        sim.grow(8);
        for _ in 0..40 {
            let id = sim.random(8);
            let other = sim.random(8);
            let span = Duration::from_millis(sim.random(6000) as u64);
            match sim.random(6) {
                0 => sim.crash(id),
                1 => sim.start(id),
                2 => sim.pause(id, span * 5),
                3 => sim.cut_one_way(&[id], &[other]),
                4 => sim.partition(&Vec::from_iter(0..id), &Vec::from_iter(id..8)),
                _ => sim.heal(),
            }
            sim.run_for(span);
        }
        sim.heal();
        if sim.nodes[0].swim.is_none() {
            sim.start(0);
        }
        sim.converge();
        assert!(sim.nodes.iter().all(|node| !node.was_refused));
    });
}
