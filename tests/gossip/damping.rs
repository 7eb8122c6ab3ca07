//! Tests which members are damped for flapping, and how a damped member is released.

use std::time::Duration;

use ringway::gossip::swim::Input;
use ringway::gossip::{AppHealth, Profile};

use crate::sim::{Id, Sim};
use crate::{from_each_seed, secs};

fn edit_profile(sim: &mut Sim, id: Id, change: impl FnOnce(&mut Profile)) {
    let mut profile = sim.swim(id).me().profile.clone();
    change(&mut profile);
    sim.feed(id, Input::SetProfile(profile));
}

/// Makes the apps unhealthy for two seconds, and then healthy for two seconds.
fn flap_apps(sim: &mut Sim, ids: &[Id]) {
    for app in [AppHealth::Unhealthy, AppHealth::Healthy] {
        ids.iter().for_each(|id| edit_profile(sim, *id, |me| me.app = app));
        sim.run_for(secs(2));
    }
}

/// The damped members, or `None` if the running nodes disagree about them.
fn damped(sim: &Sim) -> Option<Vec<String>> {
    let mut views =
        sim.running().map(|id| sim.swim(id).damped().iter().map(ToString::to_string).collect::<Vec<_>>());
    let first = views.next()?;
    views.all(|view| view == first).then_some(first)
}

fn is_damped(sim: &Sim, names: &[&str]) -> bool {
    damped(sim).is_some_and(|damped| damped == names)
}

#[test]
fn every_kind_of_flapping_is_damped_within_a_minute() {
    let stall = |sim: &mut Sim, span: Duration| {
        sim.pause(1, span);
        sim.run_for(span + secs(2));
    };
    let crash = |sim: &mut Sim| {
        sim.crash(1);
        sim.run_for(secs(1));
        sim.start(1);
        sim.run_for(secs(3));
    };
    let kinds: [&dyn Fn(&mut Sim); 4] = [
        &|sim| flap_apps(sim, &[1]),
        &|sim| stall(sim, Duration::from_millis(1900)),
        &|sim| stall(sim, secs(4)),
        &crash,
    ];
    for (flap, size) in kinds.into_iter().flat_map(|flap| [(flap, 3), (flap, 8)]) {
        from_each_seed(|sim| {
            sim.grow(size);
            (0..10).for_each(|_| flap(sim));
            assert!(is_damped(sim, &["n1"]), "{:?} of {size}", damped(sim));
            sim.converge();
        });
    }
}

#[test]
fn a_member_returns_when_its_score_has_decayed_and_not_while_it_flaps() {
    from_each_seed(|sim| {
        sim.grow(4);
        (0..5).for_each(|_| flap_apps(sim, &[1]));
        let newcomer = sim.add(&[0]);
        sim.start(newcomer);
        for _ in 0..60 {
            flap_apps(sim, &[1]);
            assert!(is_damped(sim, &["n1"]));
        }
        sim.run_for(secs(150));
        assert!(is_damped(sim, &["n1"]));
        assert!(sim.run_until("the member is released", |sim| is_damped(sim, &[])) < secs(45));
    });
}

#[test]
fn a_member_returns_after_the_longest_time_or_when_undamped() {
    from_each_seed(|sim| {
        sim.damping.max_duration = secs(30);
        sim.grow(4);
        (0..5).for_each(|_| flap_apps(sim, &[1]));
        assert!(is_damped(sim, &["n1"]));
        assert!(sim.run_until("the member is released", |sim| is_damped(sim, &[])) < secs(30));

        (0..5).for_each(|_| flap_apps(sim, &[1]));
        assert!(is_damped(sim, &["n1"]));
        sim.feed(3, Input::Undamp(sim.nodes[1].name.clone()));
        assert!(sim.run_until("the member is released", |sim| is_damped(sim, &[])) < secs(2));
        flap_apps(sim, &[1]);
        assert!(is_damped(sim, &[]), "the score was cleared");
    });
}

#[test]
fn a_node_with_a_bad_link_damps_nobody_else() {
    for (size, is_one_way) in [(3, true), (3, false), (6, true), (6, false)] {
        from_each_seed(|sim| {
            sim.grow(size);
            let others = Vec::from_iter(1..size);
            for _ in 0..15 {
                if is_one_way {
                    sim.cut_one_way(&others, &[0])
                } else {
                    sim.partition(&others, &[0])
                }
                let span = secs(1 + sim.random(14) as u64);
                sim.run_for(span);
                sim.heal();
                sim.run_for(secs(4));
                assert!(sim.running().flat_map(|id| sim.swim(id).damped()).all(|name| name.as_str() == "n0"));
            }
        });
    }
}

#[test]
fn damping_never_takes_more_than_its_share_or_the_last_member() {
    for (size, max_share, most) in [(2, 0.34, 0), (6, 0.34, 2), (3, 1.0, 2)] {
        from_each_seed(|sim| {
            sim.damping.max_share = max_share;
            sim.grow(size);
            (0..8).for_each(|_| flap_apps(sim, &Vec::from_iter(0..size)));
            sim.run_for(secs(3));
            assert_eq!(damped(sim).unwrap().len(), most);
        });
    }
}

#[test]
fn graceful_restarts_and_work_on_a_drained_member_cost_nothing() {
    from_each_seed(|sim| {
        sim.grow(4);
        edit_profile(sim, 2, |me| me.is_drained = true);
        for _ in 0..10 {
            edit_profile(sim, 1, |me| me.is_stopping = true);
            flap_apps(sim, &[1, 2]);
            sim.feed(1, Input::Leave);
            sim.crash(1);
            sim.start(1);
            sim.converge();
            assert!(is_damped(sim, &[]));
        }
    });
}
