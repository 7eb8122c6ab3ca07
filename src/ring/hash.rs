//! FarmHash `Fingerprint32`, which matches Google's implementation for every input.

const C1: u32 = 0xcc9e_2d51;
const C2: u32 = 0x1b87_3593;

pub fn fingerprint32(bytes: &[u8]) -> u32 {
    if bytes.len() <= 4 { hash_short_input(bytes) } else { farmhash::fingerprint32(bytes) }
}

/// Hashes up to four bytes. Google's code reads these bytes as signed, but the `farmhash` crate reads them as
/// unsigned. The crate therefore gives the wrong hash for a key such as `é`.
fn hash_short_input(bytes: &[u8]) -> u32 {
    let (sum, folded) = bytes.iter().fold((0u32, 9), |(sum, folded), byte| {
        let sum = sum.wrapping_mul(C1).wrapping_add_signed(byte.cast_signed().into());
        (sum, folded ^ sum)
    });
    avalanche(combine(sum, combine(bytes.len() as u32, folded)))
}

/// Mixes one word into the hash. FarmHash calls this `Mur`.
fn combine(word: u32, hash: u32) -> u32 {
    let word = word.wrapping_mul(C1).rotate_right(17).wrapping_mul(C2);
    (hash ^ word).rotate_right(19).wrapping_mul(5).wrapping_add(0xe654_6b64)
}

/// Spreads each bit over the whole hash. FarmHash calls this `fmix`.
fn avalanche(hash: u32) -> u32 {
    let hash = (hash ^ (hash >> 16)).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ (hash >> 13)).wrapping_mul(0xc2b2_ae35);
    hash ^ (hash >> 16)
}
