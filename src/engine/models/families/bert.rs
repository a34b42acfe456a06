//! BERT (Devlin et al., 2018), whose architecture RoBERTa and XLM-RoBERTa share, MPNet (Song et al.,
//! 2020) and nomic-bert (Nussbaum et al., 2024). They are post-norm: a norm follows each residual
//! sum.

use kiln_base::Result;
use kiln_ir::{Attention, Input, Unary, Value};

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn bert(net: &mut Net) -> Result<()> {
    with_learned_positions(net, SelfAttention::default())
}

/// One table of biases for relative positions serves all the layers.
pub fn mpnet(net: &mut Net) -> Result<()> {
    let key = "attention.relative_buckets_count";
    if net.source.count(key)? != Attention::BUCKETS {
        return Err(net.source.bad_key(key, "is not 32"));
    }
    let attention = SelfAttention {
        relative_bias: Some(net.param("attn_rel_b.weight")?),
        ..SelfAttention::default()
    };
    with_learned_positions(net, attention)
}

fn with_learned_positions(net: &mut Net, attention: SelfAttention) -> Result<()> {
    let x = net.embed()?;
    let x = net.add_embedding(x, "position_embd", Input::Positions)?;
    encoder(net, x, attention, |net, x| {
        net.feed_forward(x, Unary::GeluErf)
    })
}

pub fn nomic_bert(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    encoder(net, x, SelfAttention::with(Rotary::HALVES), |net, x| {
        net.gated_feed_forward(x, Unary::Silu)
    })
}

/// Every second layer has experts, which like the dense blocks have no gate.
pub fn nomic_bert_moe(net: &mut Net) -> Result<()> {
    const MOE: MoeConfig = MoeConfig {
        ungated: Some(|up| up.apply(Unary::GeluErf)),
        ..MoeConfig::UNNORMALIZED_SOFTMAX
    };
    let x = net.embed()?;
    encoder(net, x, SelfAttention::with(Rotary::HALVES), |net, x| {
        net.dense_or_experts(x, MOE)
    })
}

fn encoder(
    net: &mut Net,
    mut x: Value,
    attention: SelfAttention,
    feed_forward: fn(&mut Net, Value) -> Result<Value>,
) -> Result<()> {
    if net.has("token_types") {
        x = net.add_embedding(x, "token_types", Input::Segments)?;
    }
    let x = net.layer_norm(x, "token_embd_norm")?;
    let x = net.layers(x, |net, x| {
        let h = net.attention(x, attention)?;
        let x = net.add(x, h)?;
        let x = net.layer_norm(x, "attn_output_norm")?;

        let h = feed_forward(net, x)?;
        let x = net.add(x, h)?;
        net.layer_norm(x, "layer_output_norm")
    })?;
    net.finish(x)
}
