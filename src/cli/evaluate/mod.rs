//! Runs a model over a text, to measure its perplexity or to collect an importance matrix.
//!
//! As in llama.cpp, the text is cut into chunks of one context each, which are evaluated
//! independently.

mod importance;
mod perplexity;
mod score;

use kiln_base::{Error, Result};
use kiln_engine::runtime::Sizes;
use kiln_ir::Bounds;

pub use importance::Collector;
pub use perplexity::{Report, Scorer};

/// The default chunk length is llama.cpp's, so that the figures can be compared.
const DEFAULT_CHUNK: usize = 512;
/// The shortest chunk in whose second half a token is predicted.
const SHORTEST_CHUNK: usize = 3;
/// The rows of logits that are held at a time.
const OUTPUTS: usize = 128;

/// What to load a model with. Its context is the length of a chunk.
pub fn sizes(asked: Sizes) -> Sizes {
    Sizes {
        context: asked.context.or(Some(DEFAULT_CHUNK)),
        caps_context: false,
        step: Bounds {
            outputs: OUTPUTS,
            ..asked.step
        },
        ..asked
    }
}

/// Cuts a text into whole chunks, each with `bos` in the place of its first token.
pub fn chunks(tokens: &mut [u32], len: usize, bos: Option<u32>) -> Result<Vec<&[u32]>> {
    if len < SHORTEST_CHUNK {
        return Err(Error::Input(format!(
            "a chunk of {len} is too short; use -c {SHORTEST_CHUNK} or more"
        )));
    } else if tokens.len() < len {
        return Err(Error::Input(format!(
            "the text has {} tokens, and one chunk needs {len}; give a longer text, or lower -c",
            tokens.len()
        )));
    }
    let chunks = tokens.chunks_exact_mut(len).map(|chunk| {
        chunk[0] = bos.unwrap_or(chunk[0]);
        &*chunk
    });
    Ok(chunks.collect())
}
