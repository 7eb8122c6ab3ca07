//! Fuzz targets for Ringway's own parsers, which `fuzz/` selects by name. A target panics only if it finds a bug.

use std::sync::LazyLock;
use std::time::Duration;

use crate::gossip::swim::{Input, Swim};
use crate::gossip::{AppHealth, Body, Member, Packet, Profile};
use crate::store::Machines;
use crate::{dispatch, node, store};

type Parser = fn(&[u8]);

pub const PARSERS: [(&str, Parser); 5] = [
    ("gossip", gossip),
    ("frames", |bytes| store::fuzz::frame(bytes, &MACHINES)),
    ("routes", dispatch::fuzz::route),
    ("records", store::fuzz::record),
    ("backups", store::fuzz::backup),
];

static MACHINES: LazyLock<Machines> = LazyLock::new(node::machines);

/// Feeds the bytes to gossip twice: as a whole packet, and appended to a valid packet. In protocol buffers a later
/// field replaces an earlier field, so the second form often passes validation.
fn gossip(bytes: &[u8]) {
    let member = |name: &str| {
        let address = ([127, 0, 0, 1], 1).into();
        Member::new(
            name.parse().expect("a valid name"),
            1,
            Profile::new(address, address, address, 1, AppHealth::Healthy),
        )
    };
    let updates = ["a", "b"].map(|name| std::sync::Arc::new(member(name)).into()).into();
    let valid =
        Packet { from: member("b").contact(), checksum: 0, store: 0, body: Body::Gossip, updates }.encode();
    let start = crate::runtime::Instant::now();
    let mut swim = Swim::new(member("a"), Default::default(), Default::default(), 1, start);
    for bytes in [&valid, bytes, &[&valid, bytes].concat()] {
        let Some(packet) = Packet::decode(bytes) else { continue };
        swim.step(start, Input::Datagram(packet.clone()));
        assert!(
            Packet::decode(&swim.answer(start, packet).encode()).is_some(),
            "the reply cannot be decoded"
        );
    }
    (1..4).for_each(|seconds| swim.step(start + Duration::from_secs(seconds), Input::Wake));
}

/// Runs every target on random inputs, and on the inputs in `fuzz/found`, each of which once revealed a bug.
#[test]
fn no_parser_panics() {
    use rand::{RngExt, SeedableRng};

    let mut random = rand::rngs::SmallRng::seed_from_u64(8);
    let found = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/found")).into_iter().flatten();
    let generated = (0..500).map(|size| {
        (0..size % 40).map(|_| b"\0\x01\x08\x12\x92/.%2Fch;"[random.random_range(0..13)]).collect()
    });
    for bytes in found.map(|file| std::fs::read(file.unwrap().path()).unwrap()).chain(generated) {
        PARSERS.iter().for_each(|(_, parse)| parse(&bytes));
    }
}
