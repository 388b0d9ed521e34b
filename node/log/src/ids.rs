//! Which shard an id belongs to.
//!
//! A minted id is twenty base-32 digits, a dash, and its shard in hexadecimal. The first nine digits are the time, so
//! that a listing is in order of creation. Any other id is hashed. Both rules are part of the stored format.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::raft::ShardId;

const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const LENGTH: usize = 20;
const RANDOM_BITS: u32 = 55;

#[inline]
pub fn shard_of(id: &str, shards: u16) -> ShardId {
    let named = || {
        let &[b'-', high, low] = id.as_bytes().get(LENGTH..)? else { return None };
        let shard = char::from(high).to_digit(16)? << 4 | char::from(low).to_digit(16)?;
        (shard < shards.into()).then_some(shard as ShardId)
    };
    named().unwrap_or_else(|| shard_for(id.as_bytes(), shards))
}

#[inline]
pub fn shard_for(route: &[u8], shards: u16) -> ShardId {
    // Scaling the top bits spreads as evenly as a remainder, without a division.
    (((xxh3_64(route) >> 32) * u64::from(shards)) >> 32) as ShardId
}

pub fn mint(shard: ShardId, now_ms: u64) -> String {
    spell(u128::from(now_ms) << RANDOM_BITS | fastrand::u128(..1 << RANDOM_BITS), shard)
}

pub fn derive(shard: ShardId, seed: &[u8]) -> String {
    spell(xxh3_128(seed), shard)
}

fn spell(bits: u128, shard: ShardId) -> String {
    let digits: String =
        (0..LENGTH).rev().map(|place| char::from(DIGITS[(bits >> (5 * place)) as usize % 32])).collect();
    format!("{digits}-{shard:02x}")
}
