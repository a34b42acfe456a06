//! MiniMax-M2 and M3 (MiniMax). In M3, each KV head attends only to the blocks that a head of an
//! indexer picks for it.

use kiln_base::Result;
use kiln_ir::{Indexer, NormKind, Scoring, Window};

use super::gpt_oss;
use crate::models::blocks::{IndexerInput, MoeConfig, Picks, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn minimax_m2(net: &mut Net) -> Result<()> {
    let attention = SelfAttention {
        qk_norm: QkNorm::Whole(NormKind::Rms),
        ..SelfAttention::with(Rotary::HALVES)
    };
    net.pre_norm_decoder(MoeConfig::SIGMOID, |net, h| net.attention(h, attention))
}

pub fn minimax_m3(net: &mut Net) -> Result<()> {
    net.source.skip_keys("attention.indexer.");
    let moe = MoeConfig {
        hidden: gpt_oss::clamped_swiglu,
        ..MoeConfig::UNNORMALIZED_SIGMOID
    };
    let attention = SelfAttention {
        indexer: Some(indexer),
        ..SelfAttention::with_qk_norm(Rotary::HALVES)
    };
    net.pre_norm_decoder(moe, |net, h| net.attention(h, attention))
}

fn indexer(net: &mut Net, IndexerInput { x, rotation, .. }: IndexerInput) -> Result<Option<Picks>> {
    let is_sparse = net.source.in_layer("attention.indexer.types")?;
    if !is_sparse.unwrap_or(net.has("indexer.q_proj")) {
        return Ok(None);
    }
    let block = net.source.count("attention.indexer.block_size")?;
    let q = net.index_queries(x, "indexer.q_proj", rotation)?;
    let k = net.linear(x, "indexer.k_proj")?;
    let k = net.rms_norm(k, "indexer.k_norm")?;
    let k = net.rotate_block(k, rotation, 1)?;
    let indexer = Indexer {
        q,
        keys: net.graph.cached(k, 1, Window::All)?,
        weights: None,
        scoring: Scoring::BlockMax,
        block,
        top: net.source.count("attention.indexer.top_k")?,
        local: net.source.count_or("attention.indexer.local_blocks", 0)?,
    };
    Ok(Some(Picks {
        blocks: net.graph.add(indexer)?,
        block,
        tail: false,
    }))
}
