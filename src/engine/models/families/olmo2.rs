//! OLMo 2 (Team OLMo, 2024), which normalises each block's output and not its input; OLMo 3, which
//! adds a sliding window in three layers of four; and OLMoE (Muennighoff et al., 2024), which has
//! their QK norm in Llama's layers.

use kiln_base::Result;
use kiln_ir::{NormKind, Unary};

use crate::models::blocks::{MoeConfig, QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn olmo2(net: &mut Net) -> Result<()> {
    decoder(net, |net| {
        let window = net.window(0, 4)?;
        Ok(SelfAttention {
            window,
            ..attention()
        })
    })
}

pub fn olmoe(net: &mut Net) -> Result<()> {
    net.pre_norm_decoder(MoeConfig::UNNORMALIZED_SOFTMAX, |net, h| {
        net.attention(h, attention())
    })
}

fn attention() -> SelfAttention {
    SelfAttention {
        qk_norm: QkNorm::Whole(NormKind::Rms),
        ..SelfAttention::with(Rotary::SCALED_IF_GLOBAL)
    }
}

pub fn decoder(net: &mut Net, attention: fn(&Net) -> Result<SelfAttention>) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.attention(x, attention(net)?)?;
        let h = net.rms_norm(h, "post_attention_norm")?;
        let x = net.add(x, h)?;

        let h = net.gated_feed_forward(x, Unary::Silu)?;
        let h = net.rms_norm(h, "post_ffw_norm")?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
