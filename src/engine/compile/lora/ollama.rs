//! Repairs the Llama adapters of Ollama's converter.
//!
//! GGUF's Llama has the rows of Q and K in another order than the checkpoint, so the rows of their
//! factor B have to move too. Ollama's converter moves the numbers of A instead, which gives
//! another adapter than the one that was trained. Both moves are permutations, so they can be put
//! right.

use std::collections::BTreeMap;

use kiln_base::Result;
use kiln_formats::gguf::{Gguf, Tensor};

/// Returns the bytes that take the place of some of the file's tensors, by name.
pub fn repaired_factors(
    file: &Gguf,
    factors: &BTreeMap<String, [Tensor; 2]>,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let (metadata, mut repaired) = (&file.metadata, BTreeMap::new());
    // Only Ollama's converter writes this version together with the base model's heads.
    let heads = metadata.get::<usize>("llama.attention.head_count")?;
    let (Some(heads), Some("v0.2")) = (heads, metadata.get("general.version")?) else {
        return Ok(repaired);
    };
    let kv_heads = metadata.get("llama.attention.head_count_kv")?;
    for (name, [a, b]) in factors {
        let own_heads = match name.rsplit('.').nth(1) {
            Some("attn_q") => heads,
            Some("attn_k") => kv_heads.unwrap_or(heads),
            _ => continue,
        };
        // The converter takes A for a matrix with rows as long as the rank, as B has.
        let row_bytes = b.format.bytes(b.dims[0]);
        let a_halves = RotaryOrder::new(a, row_bytes, heads);
        if let Some((a_order, b_order)) = a_halves.zip(RotaryOrder::new(b, row_bytes, own_heads)) {
            repaired.insert(a.name.clone(), a_order.separate(file.data(a)));
            repaired.insert(b.name.clone(), b_order.interleave(file.data(b)));
        }
    }
    Ok(repaired)
}

/// Moves the rows of each head between two halves, as a checkpoint has them, and adjacent pairs.
struct RotaryOrder {
    row_bytes: usize,
    pairs: usize,
}

impl RotaryOrder {
    /// Returns `None` unless the tensor is made of such heads. The converter writes no other.
    fn new(tensor: &Tensor, row_bytes: usize, heads: usize) -> Option<Self> {
        let bytes_per_pair = row_bytes.checked_mul(heads)?.checked_mul(2)?;
        let fits = tensor.format.block_len == 1 && tensor.bytes().is_multiple_of(bytes_per_pair);
        fits.then(|| Self {
            row_bytes,
            pairs: tensor.bytes() / bytes_per_pair,
        })
    }

    fn interleave(&self, bytes: &[u8]) -> Vec<u8> {
        self.gather(bytes, |row| row % 2 * self.pairs + row / 2)
    }

    fn separate(&self, bytes: &[u8]) -> Vec<u8> {
        self.gather(bytes, |row| row % self.pairs * 2 + row / self.pairs)
    }

    fn gather(&self, bytes: &[u8], source_row: impl Fn(usize) -> usize) -> Vec<u8> {
        let mut moved = Vec::with_capacity(bytes.len());
        for head in bytes.chunks_exact(2 * self.pairs * self.row_bytes) {
            for row in (0..2 * self.pairs).map(&source_row) {
                moved.extend_from_slice(&head[row * self.row_bytes..][..self.row_bytes]);
            }
        }
        moved
    }
}
