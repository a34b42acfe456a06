//! BLOOM (BigScience, 2022) and MPT (MosaicML, 2023): GPT-2's layers, with ALiBi in place of
//! learned positions.

use kiln_base::Result;
use kiln_ir::{Input, NormKind, Unary};

use super::gpt2;
use crate::models::blocks::{QkNorm, SelfAttention};
use crate::models::net::Net;

/// The maximum bias of the ALiBi paper, which BLOOM's files do not record.
const MAX_BIAS: f32 = 8.0;

pub fn bloom(net: &mut Net) -> Result<()> {
    net.source.assume("attention.max_alibi_bias", MAX_BIAS);
    let x = net.embed()?;
    let x = net.layer_norm(x, "token_embd_norm")?;
    gpt2::decoder(net, x, Unary::Gelu, attention)
}

pub fn mpt(net: &mut Net) -> Result<()> {
    let mut x = net.embed()?;
    if net.has("position_embd") {
        x = net.add_embedding(x, "position_embd", Input::Positions)?;
    }
    gpt2::decoder(net, x, Unary::GeluErf, attention)
}

fn attention(net: &Net) -> Result<SelfAttention> {
    Ok(SelfAttention {
        alibi: net.source.number("attention.max_alibi_bias")?,
        qk_norm: net.if_qk_norm(QkNorm::Whole(NormKind::Layer)),
        ..SelfAttention::default()
    })
}
