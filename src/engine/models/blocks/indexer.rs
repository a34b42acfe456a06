//! The parts of sparse attention: indexers, which pick the keys that a query attends to, and the
//! pooling of blocks of keys.

use kiln_base::Result;
use kiln_ir::{
    Attention, Indexer, KeySet, NormKind, Normalize, Op, Pool, Rotation, Scoring, SparseAttention,
    Value,
};

use crate::models::net::Net;

/// The epsilon of the layer norm of a lightning indexer's keys, whatever the model's is.
const KEY_NORM_EPS: f32 = 1e-6;

/// What an indexer may read of its layer's attention.
#[derive(Clone, Copy)]
pub struct IndexerInput {
    pub x: Value,
    /// The input of the projection of queries, which in MLA is a latent vector.
    pub query_input: Value,
    pub rotation: Option<Rotation>,
}

/// The blocks that each query attends to.
#[derive(Clone, Copy)]
pub struct Picks {
    pub blocks: Value,
    /// The number of positions in a block.
    pub block: usize,
    /// Whether the positions after the last complete block count too.
    pub tail: bool,
}

/// Builds a layer's indexer, or gives `None` if the layer attends to everything.
pub type BuildIndexer = fn(&mut Net, IndexerInput) -> Result<Option<Picks>>;

impl Net<'_> {
    /// Adds `attention`, but only to the keys in `picks` if there are any.
    pub(super) fn add_attention(
        &mut self,
        attention: Attention,
        picks: Option<Picks>,
    ) -> Result<Value> {
        let Some(Picks {
            blocks,
            block,
            tail,
        }) = picks
        else {
            return Ok(self.graph.add(attention)?);
        };
        let set = KeySet {
            keys: attention.keys,
            values: attention.values,
            block,
            picks: Some(blocks),
            whole_blocks: true,
            tail,
        };
        self.sparse_attention(attention, vec![set])
    }

    /// Adds `attention`, to `sets` in place of its caches.
    pub fn sparse_attention(&mut self, attention: Attention, sets: Vec<KeySet>) -> Result<Value> {
        let key = match attention.bidirectional {
            true => Some("attention.causal"),
            false => attention.soft_cap.map(|_| "attn_logit_softcapping"),
        };
        if let Some(key) = key {
            return Err(self
                .source
                .bad_key(key, "does not go with sparse attention"));
        }
        Ok(self.graph.add(SparseAttention {
            q: attention.q,
            sets,
            value_dim: attention.value_dim,
            scale: attention.scale,
            sinks: attention.sinks,
        })?)
    }

    /// The size of an indexer's heads.
    pub fn index_dim(&self) -> Result<usize> {
        self.source.count("attention.indexer.key_length")
    }

    /// The number of blocks that an indexer picks, where the metadata counts their positions.
    pub fn top_blocks(&self, block: usize) -> Result<usize> {
        Ok(self.source.count("attention.indexer.top_k")? / block)
    }

    /// Projects an indexer's queries, and applies any norm and RoPE to each head.
    pub fn index_queries(&mut self, x: Value, name: &str, by: Option<Rotation>) -> Result<Value> {
        let (heads, head) = (
            self.source.count("attention.indexer.head_count")?,
            self.index_dim()?,
        );
        self.check_rows(name, heads * head)?;
        let mut q = self.linear(x, name)?;
        if self.has("indexer.q_norm") {
            q = self.group_norm(q, "indexer.q_norm", head)?;
        }
        self.apply_rope(q, by.map(|by| Rotation { head, ..by }))
    }

    /// The keys of DeepSeek's lightning indexer, before any RoPE.
    pub fn lightning_keys(&mut self, x: Value) -> Result<Value> {
        let k = self.linear(x, "indexer.attn_k")?;
        let by = Normalize {
            kind: NormKind::Layer,
            eps: KEY_NORM_EPS,
            ..self.plain_norm(NormKind::Rms)?
        };
        self.norm(k, "indexer.k_norm", by)
    }

    /// Caches the key `k` of each block, and picks `top` blocks with the lightning indexer
    /// (DeepSeek-AI, 2025). Its positive scales change no ranking, so they are left out.
    pub fn lightning_indexer(
        &mut self,
        x: Value,
        [q, k]: [Value; 2],
        block: usize,
        top: usize,
    ) -> Result<Value> {
        let keys = self.graph.cached_blocks(k, block)?;
        let weights = self
            .has("indexer.proj")
            .then(|| self.linear(x, "indexer.proj"));
        Ok(self.graph.add(Indexer {
            q,
            keys,
            weights: weights.transpose()?,
            scoring: Scoring::Lightning,
            block,
            top,
            local: 0,
        })?)
    }

    /// Builds this layer's own indexer if `is_own`, and otherwise returns the last one's picks.
    pub fn own_or_shared_picks(
        &mut self,
        is_own: bool,
        build: impl FnOnce(&mut Self) -> Result<Picks>,
    ) -> Result<Option<Picks>> {
        let key = "attention.indexer.types";
        if self.source.in_layer(key)?.unwrap_or(is_own) {
            self.picks = Some(build(self)?);
        }
        // Some files keep the tensors of an indexer that is never run.
        self.source.skip(&[
            "indexer.attn_k",
            "indexer.attn_q_b",
            "indexer.k_norm",
            "indexer.proj",
        ]);
        self.source
            .skip(&["indexer_compressor_ape", "indexer_compressor_gate"]);
        let missing = || self.source.bad_key(key, "leaves no indexer to share");
        self.picks.ok_or_else(missing).map(Some)
    }

    /// Pools `x` over blocks of positions. With a `compressor`, the weights come from that one's
    /// gate of the layer's `input` and its bias for each place; otherwise they are equal.
    pub fn pool(
        &mut self,
        x: Value,
        block: usize,
        compressor: Option<(&str, Value)>,
        overlaps: bool,
    ) -> Result<Value> {
        let (mut gates, mut bias) = (None, None);
        if let Some((name, input)) = compressor {
            gates = Some(self.linear(input, &*format!("{name}_gate"))?);
            bias = Some(self.param(&format!("{name}_ape.weight"))?);
        }
        let slot = self.slot(Pool::COLUMN_STATE * self.width(x))?;
        Ok(self.graph.add(Pool {
            x,
            gates,
            bias,
            block,
            overlaps,
            slot,
        })?)
    }

    /// Rotates the key of a block, which is one head, by the block's first position.
    pub fn rotate_block(&mut self, k: Value, by: Option<Rotation>, block: usize) -> Result<Value> {
        let Some(by) = by else { return Ok(k) };
        let mut angles = self.graph.op_of(by.angles).clone();
        if let Op::Angles(angles) = &mut angles {
            angles.lag = block - 1;
        }
        let (angles, head) = (self.graph.add(angles)?, self.width(k));
        self.apply_rope(k, Some(Rotation { angles, head, ..by }))
    }
}
