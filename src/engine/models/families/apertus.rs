//! Apertus (Swiss AI Initiative, 2025): an MLP without a gate, whose activation is xIELU (Huang and
//! Schlag, 2024) with learned constants.

use kiln_base::Result;
use kiln_ir::{Expr, Unary, Value};

use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

pub fn apertus(net: &mut Net) -> Result<()> {
    let attention = SelfAttention::with_qk_norm(Rotary::HALVES);
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, h| net.attention(h, attention))?;
        net.residual(x, "ffn_norm", xielu_mlp)
    })?;
    net.finish_normed(x)
}

fn xielu_mlp(net: &mut Net, x: Value) -> Result<Value> {
    let constant = |name| net.source.foreign_number(&format!("xielu.{name}"));
    let (beta, eps) = (constant("beta")?, constant("eps")?);
    let positive = Unary::Softplus.eval(constant("alpha_p")?);
    let negative = Unary::Softplus.eval(constant("alpha_n")?) + beta;
    net.ungated_feed_forward(x, |x: Expr| {
        let (above, below) = (x.clone().max(0.0), x.clone().min(0.0));
        // Above 0 this adds about `eps`, which is -1e-6.
        let curve = x.clone().min(eps).apply(Unary::Exp) - 1.0 - below;
        above.clone() * above * positive + curve * negative + x * beta
    })
}
