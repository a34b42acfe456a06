//! DeepSeek V4 (DeepSeek-AI): hyper-connections, and attention with one head that is both key and
//! value. A query sees a short window, and in most layers also the summaries of earlier blocks: all
//! of them where blocks are long, and those that an indexer picks where they are short.

use kiln_base::Result;
use kiln_ir::{Angles, Gating, KeySet, Pairs, Rotation, Stack, Value, Window};

use crate::models::blocks::{Clamp, Guess, HyperConnections, Linear, MoeConfig, Rotary};
use crate::models::net::Net;

const MOE: MoeConfig = MoeConfig {
    gating: Gating::SqrtSoftplus,
    clamp: Some(Clamp::BeforeActivation),
    ..MoeConfig::SOFTMAX
};

/// Layers with summaries have a base of their own, and they alone are scaled.
const ROTARY: Rotary = Rotary {
    base_key: "attention.compress_rope_freq_base",
    amplifies: false,
    scales_local: false,
    ..Rotary::ADJACENT
};

pub fn deepseek4(net: &mut Net) -> Result<()> {
    net.source.count_drafting_blocks_only_if_present();
    net.source.skip_keys("attention.indexer.");
    net.source.skip_keys(ROTARY.base_key);
    net.source.skip_keys(Rotary::ADJACENT.base_key);
    let hc = HyperConnections::read(net)?;
    let x = net.embed()?;
    let x = net.mix(x, None, [1, hc.streams])?;
    let layer = |net: &mut Net, x| {
        // This bias routes the rows of pictures.
        net.source.skip(&["exp_probs_b_vl"]);
        let x = hc.around(net, x, "attn", attention)?;
        hc.around(net, x, "ffn", |net, h| net.dense_or_experts(h, MOE))
    };
    let streams = net.layers(x, layer)?;
    let x = hc.collapse(net, streams)?;
    net.finish_normed(x)?;

    net.draft_head(streams, Net::embed, |net, embedding, streams| {
        let (width, mut joined) = (net.width(embedding), None);
        for index in 0..hc.streams {
            let stream = net.slice(streams, index * width, width)?;
            let stream = net.join_for_mtp(embedding, stream)?;
            joined = Some(joined.map_or(Ok(stream), |it| net.concat(it, stream, 1))?);
        }
        let state = layer(net, joined.unwrap_or(streams))?;
        let hidden = hc.collapse(net, state)?;
        let hidden = net.mtp_norm(hidden)?;
        Ok(Guess { hidden, state })
    })
}

fn attention(net: &mut Net, x: Value) -> Result<Value> {
    let block = net.source.count_in_layer("attention.compress_ratios")?;
    let head = net.source.count("attention.key_length")?;
    let window = Window::Sliding(net.source.count("attention.sliding_window")?);
    let by = rotation(net, head, block, 1.0)?;

    let latent = net.linear(x, "attn_q_a")?;
    let latent = net.rms_norm(latent, "attn_q_a_norm")?;
    let q = net.linear(latent, "attn_q_b")?;
    let q = net.rms_norm_heads(q, head)?;
    let q = net.apply_rope(q, by)?;
    let kv = net.linear(x, "attn_kv")?;
    let kv = net.rms_norm(kv, "attn_kv_a_norm")?;
    let kv = net.apply_rope(kv, by)?;
    let recent = net.graph.cached(kv, 1, window)?;

    let dense = net.attend(q, [recent; 2], head, (head as f32).sqrt().recip())?;
    let attended = if block == 0 {
        net.graph.add(dense)?
    } else {
        let summaries = compress(net, x, "attn_compressor", block)?;
        let summaries = net.graph.cached_blocks(summaries, block)?;
        let picks = net
            .has("indexer.attn_q_b")
            .then(|| indexer(net, x, latent, block));
        let sets = vec![
            keys(recent, 1, None),
            keys(summaries, block, picks.transpose()?),
        ];
        net.sparse_attention(dense, sets)?
    };
    // The values were rotated as keys, so this leaves them with their distance from the query.
    let back = rotation(net, head, block, -1.0)?;
    let attended = net.apply_rope(attended, back)?;
    let groups = net.source.count("attention.output_group_count")?;
    let grouped = net.matmul(
        attended,
        Linear::stacked("attn_output_a", groups),
        Stack::Heads,
    )?;
    net.linear(grouped, "attn_output_b")
}

fn keys(cache: Value, block: usize, picks: Option<Value>) -> KeySet {
    KeySet {
        keys: cache,
        values: cache,
        block,
        picks,
        whole_blocks: false,
        tail: false,
    }
}

fn indexer(net: &mut Net, x: Value, latent: Value, block: usize) -> Result<Value> {
    let by = rotation(net, net.index_dim()?, block, 1.0)?;
    let q = net.index_queries(latent, "indexer.attn_q_b", by)?;
    let k = compress(net, x, "indexer_compressor", block)?;
    // Here the metadata counts blocks, since each is one key.
    net.lightning_indexer(x, [q, k], block, net.top_blocks(1)?)
}

/// The summary of each block, at its last token.
fn compress(net: &mut Net, x: Value, name: &str, block: usize) -> Result<Value> {
    let norm = format!("{name}_norm");
    let head = net.vector(&format!("{norm}.weight"))?.width;
    let kv = net.linear(x, &*format!("{name}_kv"))?;
    let pooled = net.pool(kv, block, Some((name, x)), net.width(kv) > head)?;
    let normed = net.rms_norm(pooled, &norm)?;
    let by = rotation(net, head, block, 1.0)?;
    net.rotate_block(normed, by, block)
}

/// RoPE of the last numbers of each head, in a `direction` of 1 or -1. The pairs before those have
/// a frequency of 0.
fn rotation(net: &mut Net, head: usize, block: usize, direction: f32) -> Result<Option<Rotation>> {
    let base_key = if block == 0 {
        Rotary::ADJACENT.base_key
    } else {
        ROTARY.base_key
    };
    let angles = net.angles(Rotary { base_key, ..ROTARY }, head, block == 0)?;
    if head > Rotary::MAX_DIMS {
        return Err(net.source.bad_key("attention.key_length", "is too large"));
    }
    let mut frequencies = vec![0.0; head / 2 - angles.frequencies.len()];
    frequencies.extend(angles.frequencies.iter().map(|it| it * direction));
    Ok(Some(Rotation {
        angles: net.graph.add(Angles {
            frequencies,
            magnitude: 1.0,
            ..angles
        })?,
        head,
        pairs: Pairs::Adjacent,
    }))
}
