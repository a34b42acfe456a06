//! A weighted random choice, with randomness that is a hash of the seed, position and token.

/// Samples by an exponential race, which is equivalent to the Gumbel-max trick: each token draws an
/// exponential time whose rate is its weight, and the earliest wins.
///
/// Unlike a walk along the cumulative weights, this ignores the order of the tokens, and a small
/// change in the logits (another device, say) rarely changes the winner.
pub fn draw(weights: impl Iterator<Item = (u32, f32)>, seed: u64, position: usize) -> Option<u32> {
    let key = key(seed, position);
    let (mut winner, mut earliest) = (None, f64::MAX);
    for (token, weight) in weights {
        let uniform = uniform(key, token.into());
        let weight = f64::from(weight);
        // The wait is -ln(1 - u), which is at least u, so few tokens need the logarithm.
        if uniform < earliest * weight {
            let arrival = -(-uniform).ln_1p() / weight;
            if arrival < earliest {
                (winner, earliest) = (Some(token), arrival);
            }
        }
    }
    winner
}

/// A number from 0 to 1 that is independent of the draw at that position.
pub fn chance(seed: u64, position: usize) -> f64 {
    const NO_TOKEN: u64 = 1 << 32;
    uniform(key(seed, position), NO_TOKEN)
}

fn key(seed: u64, position: usize) -> u64 {
    splitmix(splitmix(seed, 0), position as u64)
}

fn uniform(key: u64, index: u64) -> f64 {
    (splitmix(key, index) >> 11) as f64 / (1u64 << 53) as f64
}

/// Output number `index` of Steele, Lea and Flood's SplitMix64. It is written out here because a
/// seed must mean the same in every release.
fn splitmix(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

#[test]
fn splitmix_gives_its_published_sequence() {
    let expected = [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ];
    assert_eq!([0, 1, 2].map(|index| splitmix(1234567, index)), expected);
}
