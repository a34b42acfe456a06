//! GLM-5-Next: hyper-connections around Kimi's delta attention in most layers, and in the others
//! MLA without RoPE, to the blocks that an indexer picks by their pooled keys.

use kiln_base::Result;

use crate::models::blocks::{
    Clamp, HyperConnections, IndexerInput, LatentAttention, MoeConfig, Picks,
};
use crate::models::net::Net;

const MOE: MoeConfig = MoeConfig {
    clamp: Some(Clamp::BeforeActivation),
    ..MoeConfig::UNNORMALIZED_SIGMOID
};

const ATTENTION: LatentAttention = LatentAttention {
    pairs: None,
    has_models_eps: true,
    indexer: Some(|net, input| net.own_or_shared_picks(true, |net| indexer(net, input))),
};

pub fn glm5_next(net: &mut Net) -> Result<()> {
    net.source.skip_keys("rope.");
    let hc = HyperConnections::read(net)?;
    let x = net.embed()?;
    let x = net.mix(x, None, [1, hc.streams])?;
    let x = net.layers(x, |net, x| {
        let x = hc.around(net, x, "attn", |net, h| {
            net.delta_or_latent_attention(h, ATTENTION)
        })?;
        hc.around(net, x, "ffn", |net, h| net.dense_or_experts(h, MOE))
    })?;
    let x = net.average_streams(x, hc.streams)?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)?;
    // The head has a plain residual. Its indexer would pool, and a head has no recurrent state, so
    // it attends to every key.
    let dense = LatentAttention {
        indexer: None,
        ..ATTENTION
    };
    net.mtp_head(x, |net, x| {
        net.pre_norm_layer(x, MOE, |net, h| net.latent_attention(h, dense))
    })
}

fn indexer(net: &mut Net, IndexerInput { x, query_input, .. }: IndexerInput) -> Result<Picks> {
    let block = net.source.count("attention.indexer.kpool")?;
    let q = net.index_queries(query_input, "indexer.attn_q_b", None)?;
    let k = net.lightning_keys(x)?;
    let k = net.pool(k, block, Some(("indexer_compressor", x)), false)?;
    Ok(Picks {
        blocks: net.lightning_indexer(x, [q, k], block, net.top_blocks(block)?)?,
        block,
        tail: (net.source.get("attention.indexer.kpool_select_tail")?).unwrap_or(true),
    })
}
