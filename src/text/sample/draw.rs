//! A weighted random choice, with randomness that is a hash of the seed, position and token.

/// Samples by an exponential race, which is equivalent to the Gumbel-max trick: each token draws an
/// exponential time whose rate is its weight, and the earliest wins.
///
/// Unlike a walk along the cumulative weights, this ignores the order of the tokens, and a small
/// change in the logits (another device, say) rarely changes the winner.
pub fn draw(weights: impl Iterator<Item = (u32, f32)>, seed: u64, position: usize) -> Option<u32> {
    let mut race = Race::new(seed, position);
    weights.for_each(|(token, weight)| race.enter(token, weight));
    race.winner
}

pub struct Race {
    key: u64,
    earliest: f64,
    pub winner: Option<u32>,
}

impl Race {
    pub fn new(seed: u64, position: usize) -> Self {
        Self {
            key: key(seed, position),
            earliest: f64::MAX,
            winner: None,
        }
    }

    pub fn enter(&mut self, token: u32, weight: f32) {
        let (uniform, weight) = (uniform(self.key, token.into()), f64::from(weight));
        // The wait is -ln(1 - u), which is at least u, so few tokens need the logarithm.
        if uniform < self.earliest * weight {
            let arrival = -(-uniform).ln_1p() / weight;
            if arrival < self.earliest {
                (self.winner, self.earliest) = (Some(token), arrival);
            }
        }
    }

    /// The most that a token's random bits can be for it to take the lead, with up to this weight.
    pub fn bar(&self, weight: f32) -> u64 {
        // The margin is for an exponential that is not quite monotonic, and the bits below a
        // uniform number's.
        (self.earliest * f64::from(weight) * 1.001 * u64::MAX as f64) as u64 | u64::from(u16::MAX)
    }

    #[inline(always)]
    pub fn may_pass(&self, token: u32, bar: u64) -> bool {
        splitmix(self.key, token.into()) <= bar
    }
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
