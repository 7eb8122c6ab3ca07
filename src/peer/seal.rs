//! Encrypts and authenticates UDP packets, so that only the intended process can open a packet, and only once.
//!
//! A packet is `version (1) | sender (16) | counter (8) | ciphertext | tag (16)`. The recipient's instance id is
//! authenticated as associated data, but is not sent. So a packet cannot be replayed to another node, or to the
//! same node after a restart.

use std::collections::VecDeque;

use aws_lc_rs::aead::{Aad, LessSafeKey, Nonce};

use super::Keys;
use crate::runtime::{self, HashMap};

const VERSION: u8 = 1;
/// The most senders for which a replay window is kept. Only an authenticated packet can add a sender.
const MAX_SENDERS: usize = 65_536;

/// The bytes that sealing adds to a packet.
pub const SEAL_OVERHEAD: usize = 1 + size_of::<SenderId>() + size_of::<u64>() + aws_lc_rs::aead::MAX_TAG_LEN;

/// A random id for a sending process, from which that process's key is derived.
type SenderId = [u8; 16];

/// The reason that a packet was dropped. A dropped packet changes no state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Rejection {
    /// The packet has an unknown version, or is too short for its header.
    Malformed,
    /// The packet failed authentication. It has another cluster, secret or recipient, or it was altered.
    Foreign,
    /// The packet's counter has been seen before, or is too old for the replay window.
    Replayed,
}

/// Seals this process's outgoing packets, and opens its incoming packets.
pub struct Sealer {
    keys: Keys,
    /// This process's instance id, for which incoming packets must be sealed.
    instance: u64,
    id: SenderId,
    /// The key for outgoing packets, which is derived from `id`.
    key: LessSafeKey,
    /// The counter of the last sealed packet. The counter is the nonce, so a value must never be reused.
    counter: u64,
    windows: HashMap<SenderId, ReplayWindow>,
    /// The keys of `windows`, in the order in which they will be evicted.
    senders_oldest_first: VecDeque<SenderId>,
}

impl Sealer {
    /// Makes a sealer for the process whose instance id is `instance`.
    pub fn new(keys: Keys, instance: u64) -> Self {
        let id: SenderId = runtime::random();
        let key = keys.for_packets_of(&id).next().expect("there is always a key");
        Self {
            keys,
            instance,
            id,
            key,
            counter: 0,
            windows: HashMap::default(),
            senders_oldest_first: VecDeque::new(),
        }
    }

    /// Seals a payload for the process whose instance id is `recipient`.
    pub fn seal(&mut self, recipient: u64, mut payload: Vec<u8>) -> Vec<u8> {
        self.counter += 1;
        self.key
            .seal_in_place_append_tag(nonce(self.counter), Aad::from(recipient.to_be_bytes()), &mut payload)
            .expect("a packet is far below the cipher's limit");
        [&[VERSION][..], &self.id, &self.counter.to_be_bytes(), &payload].concat()
    }

    /// Decrypts a packet in place, and returns its payload.
    pub fn open<'a>(&mut self, packet: &'a mut [u8]) -> Result<&'a [u8], Rejection> {
        let Some((&mut VERSION, rest)) = packet.split_first_mut() else { return Err(Rejection::Malformed) };
        let (&mut sender, rest): (&mut SenderId, _) =
            rest.split_first_chunk_mut().ok_or(Rejection::Malformed)?;
        let (&mut counter, sealed) = rest.split_first_chunk_mut().ok_or(Rejection::Malformed)?;
        let counter = u64::from_be_bytes(counter);
        // A failed decryption wipes its buffer, so each key is tried on a copy.
        let open = |key: LessSafeKey| {
            let mut copy = sealed.to_vec();
            let size = key
                .open_in_place(nonce(counter), Aad::from(self.instance.to_be_bytes()), &mut copy)
                .ok()?
                .len();
            Some((copy, size))
        };
        let (opened, size) = self.keys.for_packets_of(&sender).find_map(open).ok_or(Rejection::Foreign)?;
        sealed.copy_from_slice(&opened);
        let payload = &sealed[..size];
        if self.window_of(sender).admit(counter) { Ok(payload) } else { Err(Rejection::Replayed) }
    }

    fn window_of(&mut self, sender: SenderId) -> &mut ReplayWindow {
        if !self.windows.contains_key(&sender) {
            self.senders_oldest_first.push_back(sender);
            if self.senders_oldest_first.len() > MAX_SENDERS
                && let Some(oldest) = self.senders_oldest_first.pop_front()
            {
                self.windows.remove(&oldest);
            }
        }
        self.windows.entry(sender).or_default()
    }
}

fn nonce(counter: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&counter.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

/// Records which of a sender's latest 128 counters have been seen. Any older counter is treated as seen.
#[derive(Default)]
struct ReplayWindow {
    /// The highest counter seen so far.
    highest: u64,
    /// A bitmap in which bit `n` is set if the counter `highest - n` has been seen.
    seen: u128,
}

impl ReplayWindow {
    /// Marks `counter` as seen, and returns whether it was new.
    fn admit(&mut self, counter: u64) -> bool {
        let shifted = |bits: u128, by: u64| bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX));
        if counter > self.highest {
            self.seen = shifted(self.seen, counter - self.highest);
            self.highest = counter;
        }
        let bit = shifted(1, self.highest - counter);
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealer(cluster: &str, secret: &str, instance: u64) -> Sealer {
        Sealer::new(Keys::new(&cluster.parse().unwrap(), &[secret.into()]), instance)
    }

    #[test]
    fn a_packet_opens_once_even_out_of_order() {
        let mut sender = sealer("c", "s", 1);
        let mut recipient = sealer("c", "s", 2);
        let packets: Vec<_> = (0..200).map(|i| sender.seal(2, vec![i])).collect();
        assert_eq!(packets[0].len(), 1 + SEAL_OVERHEAD);
        for i in [150, 199, 100] {
            assert_eq!(recipient.open(&mut packets[i].clone()), Ok(&[i as u8][..]));
        }
        for i in [150, 199, 100, 0] {
            assert_eq!(recipient.open(&mut packets[i].clone()), Err(Rejection::Replayed));
        }
    }

    #[test]
    fn only_the_intended_process_of_the_same_cluster_opens_a_packet() {
        let packet = sealer("c", "s", 1).seal(2, b"hello".into());
        for mut stranger in [sealer("other", "s", 2), sealer("c", "other", 2), sealer("c", "s", 3)] {
            assert_eq!(stranger.open(&mut packet.clone()), Err(Rejection::Foreign));
        }
    }

    #[test]
    fn a_damaged_packet_is_rejected_and_does_not_block_the_real_one() {
        let mut packet = sealer("c", "s", 1).seal(2, b"hello".into());
        let mut recipient = sealer("c", "s", 2);
        for i in 0..packet.len() {
            let mut flipped = packet.clone();
            flipped[i] ^= 1;
            assert!(recipient.open(&mut flipped).is_err(), "byte {i} flipped");
            assert!(recipient.open(&mut packet.clone()[..i]).is_err(), "cut at {i}");
        }
        assert!(recipient.open(&mut packet).is_ok());
    }
}
