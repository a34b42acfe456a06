//! Finds out that a huge text cannot fit, without tokenizing all of it.

use super::{EncodeOptions, Tokenizer};

/// The text is counted this many bytes at a time.
const CHUNK_BYTES: usize = 64 << 10;
/// A cut between chunks can split a word or a control token, which then counts as more tokens than
/// it has. This is far more than that adds.
const TOKENS_PER_CUT: usize = 256;
/// Ordinary text has fewer bytes in a token, so a prompt that fits is hardly ever counted twice.
const BYTES_PER_TOKEN: usize = 8;

/// By how much a text is too long.
#[derive(Clone, Copy, Debug)]
pub struct Excess {
    /// The bytes at the start that alone have too many tokens.
    pub prefix: usize,
    /// An estimate of the tokens in the whole text, from the rate in that prefix.
    pub tokens: usize,
}

impl Tokenizer {
    /// Returns `Some` only if `text` has more than `limit` tokens. `None` means that tokenizing it
    /// costs no more than the limit warrants, and gives the exact count.
    pub fn excess(&self, text: &str, limit: usize) -> Option<Excess> {
        if text.len() <= limit.saturating_mul(BYTES_PER_TOKEN).max(4 * CHUNK_BYTES) {
            return None;
        }
        let options = EncodeOptions {
            add_special: false,
            parse_special: true,
        };
        let (mut prefix, mut counted, mut certain) = (0, 0, 0);
        while prefix < text.len() {
            let end = text.floor_char_boundary(prefix + CHUNK_BYTES);
            let count = self
                .encode(&text.as_bytes()[prefix..end], options)
                .ok()?
                .len();
            (prefix, counted) = (end, counted + count);
            certain += count.saturating_sub(TOKENS_PER_CUT);
            if certain > limit {
                let tokens = (counted as f64 * text.len() as f64 / prefix as f64) as usize;
                return Some(Excess { prefix, tokens });
            }
        }
        None
    }
}
