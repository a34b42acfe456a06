//! Mamba (Gu and Dao, 2023), FalconMamba and Mamba 2 (Dao and Gu, 2024): state-space mixers alone,
//! with no feed-forward blocks. Jamba (Lieber et al., 2024) has those, and attention in a few
//! layers.

use kiln_base::Result;
use kiln_ir::Value;

use crate::models::blocks::{MoeConfig, SelfAttention};
use crate::models::net::Net;

pub fn mamba(net: &mut Net) -> Result<()> {
    mixers(net, |net, h| net.selective_scan(h))
}

pub fn mamba2(net: &mut Net) -> Result<()> {
    mixers(net, |net, h| net.mamba(h))
}

pub fn jamba(net: &mut Net) -> Result<()> {
    net.pre_norm_decoder(MoeConfig::UNNORMALIZED_SOFTMAX, |net, h| {
        match net.has("ssm_in") {
            true => net.selective_scan(h),
            false => net.attention(h, SelfAttention::default()),
        }
    })
}

fn mixers(net: &mut Net, mixer: fn(&mut Net, Value) -> Result<Value>) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| net.residual(x, "attn_norm", mixer))?;
    net.finish_normed(x)
}
