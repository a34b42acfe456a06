//! Embeddings of hashed n-grams.

use crate::Value;

/// Looks up a row of `table` for each head of `hash`, and puts those side by side. The slot
/// remembers a sequence's last tokens. The results are the rows and the slot.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramLookup {
    pub table: Value,
    /// [`Input::Tokens`](crate::Input::Tokens).
    pub tokens: Value,
    /// [`Input::IsToken`](crate::Input::IsToken).
    pub is_token: Value,
    pub slot: Value,
    pub hash: NgramHash,
}

/// A hash of the n-grams that end at a token, for each n from 2 up to the number of `multipliers`.
/// The heads are divided evenly among the n, in order. A head's row is its offset plus the XOR of
/// the 64-bit products of tokens and multipliers, newest first, modulo its size.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramHash {
    pub multipliers: Vec<u64>,
    pub offsets: Vec<usize>,
    pub sizes: Vec<usize>,
    /// The token that ends a text. It stands for every token before it, and before the first.
    pub boundary: usize,
    /// The token that stands for a row of a picture.
    pub media: usize,
}

impl NgramHash {
    pub const MAX_ORDER: usize = 8;
    pub const MAX_HEADS: usize = 64;

    /// The number of earlier tokens that it reads.
    pub fn history(&self) -> usize {
        self.multipliers.len() - 1
    }

    /// Gives the row of each head, and adds the token to `history`. That has each earlier token
    /// plus 1, newest first, and 0 for a boundary.
    pub fn advance(&self, token: Option<u32>, history: &mut [u32], rows: &mut [u32]) {
        let (token, boundary) = (token.unwrap_or(self.media as u32), self.boundary as u32);
        let times = |token: u32, at: usize| u64::from(token).wrapping_mul(self.multipliers[at]);
        let (mut mixed, heads) = (times(token, 0), self.sizes.len() / history.len());
        for (back, earlier) in history.iter().enumerate() {
            mixed ^= times(earlier.checked_sub(1).unwrap_or(boundary), back + 1);
            for (head, row) in rows.iter_mut().enumerate().skip(back * heads).take(heads) {
                *row = (self.offsets[head] as u64 + mixed % self.sizes[head] as u64) as u32;
            }
        }
        history.rotate_right(1);
        history[0] = token.wrapping_add(1);
        if token == boundary {
            history.fill(0);
        }
    }
}
