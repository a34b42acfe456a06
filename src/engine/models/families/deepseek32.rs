//! DeepSeek V3.2 (DeepSeek-AI, 2025) and GLM-5: DeepSeek V3, with attention only to the keys that a
//! lightning indexer picks. From GLM-5.2 on, most layers reuse an earlier layer's picks.

use kiln_base::Result;
use kiln_ir::{Pairs, Rotation};

use crate::models::blocks::{BuildIndexer, IndexerInput, LatentAttention, MoeConfig, Picks};
use crate::models::net::Net;

/// GLM-5.2's context, by which its older files are known. They do not list the layers with an
/// indexer, which are the first three and then every fourth.
const SHARING_CONTEXT: usize = 1 << 20;

pub fn deepseek32(net: &mut Net) -> Result<()> {
    decoder(net, |net, input| {
        indexer(net, input, Pairs::Halves).map(Some)
    })
}

pub fn glm_dsa(net: &mut Net) -> Result<()> {
    decoder(net, |net, input| {
        let shares = net.original_context()? >= SHARING_CONTEXT;
        let is_own = !shares || net.layer() < 2 || net.layer() % 4 == 2;
        net.own_or_shared_picks(is_own, |net| indexer(net, input, Pairs::Adjacent))
    })
}

fn decoder(net: &mut Net, indexer: BuildIndexer) -> Result<()> {
    net.decoder_with_draft_head(|net, x| {
        // A draft head has no picks to share, and some files leave out its indexer.
        let is_dense = net.source.is_in_draft_head()? && !net.has("indexer.attn_q_b");
        let attention = LatentAttention {
            indexer: (!is_dense).then_some(indexer),
            ..LatentAttention::DEEPSEEK
        };
        net.pre_norm_layer(x, MoeConfig::UNNORMALIZED_SIGMOID, |net, h| {
            net.latent_attention(h, attention)
        })
    })
}

fn indexer(net: &mut Net, input: IndexerInput, pairs: Pairs) -> Result<Picks> {
    let by = input.rotation.map(|by| Rotation { pairs, ..by });
    let q = net.index_queries(input.query_input, "indexer.attn_q_b", by)?;
    let k = net.lightning_keys(input.x)?;
    let k = net.rotate_block(k, by, 1)?;
    Ok(Picks {
        blocks: net.lightning_indexer(input.x, [q, k], 1, net.top_blocks(1)?)?,
        block: 1,
        tail: false,
    })
}
