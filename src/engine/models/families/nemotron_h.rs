//! Nemotron-H and Nemotron 3 (NVIDIA, 2025). A layer is just one block: Mamba 2, attention without
//! positions, or an MLP or experts with a squared ReLU and no gate.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, SelfAttention, squared_relu};
use crate::models::net::Net;

const MOE: MoeConfig = MoeConfig {
    ungated: Some(squared_relu),
    ..MoeConfig::UNNORMALIZED_SIGMOID
};

pub fn nemotron_h(net: &mut Net) -> Result<()> {
    net.source.skip_keys("rope.");
    if let Some(eps) = net.source.any_number("attention.layer_norm_epsilon")? {
        net.source.assume("attention.layer_norm_rms_epsilon", eps);
    }
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        net.residual(x, "attn_norm", |net, h| {
            if net.has("ssm_in") {
                net.mamba(h)
            } else if net.has("attn_output") {
                net.attention(h, SelfAttention::default())
            } else {
                net.dense_or_experts(h, MOE)
            }
        })
    })?;
    net.finish_normed(x)
}
