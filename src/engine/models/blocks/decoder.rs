//! The layers that most decoders share.

use kiln_base::Result;
use kiln_ir::Value;

use super::MoeConfig;
use crate::models::net::Net;

impl Net<'_> {
    /// Adds what `block` makes of `x` after the RMS norm `norm`.
    pub fn residual(
        &mut self,
        x: Value,
        norm: &str,
        block: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let h = self.rms_norm(x, norm)?;
        let h = block(self, h)?;
        self.add(x, h)
    }

    /// A whole model of Llama's shape: in each layer, `mixer` and then a dense or MoE block, each
    /// after an RMS norm.
    pub fn pre_norm_decoder(
        &mut self,
        moe: MoeConfig,
        mixer: impl Fn(&mut Self, Value) -> Result<Value>,
    ) -> Result<()> {
        let x = self.embed()?;
        let x = self.layers(x, |net, x| net.pre_norm_layer(x, moe, &mixer))?;
        self.finish_normed(x)
    }

    /// One layer of [`Self::pre_norm_decoder`].
    pub fn pre_norm_layer(
        &mut self,
        x: Value,
        moe: MoeConfig,
        mixer: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let x = self.residual(x, "attn_norm", mixer)?;
        self.residual(x, "ffn_norm", |net, h| net.dense_or_experts(h, moe))
    }

    /// Like [`Self::finish`], after the last RMS norm.
    pub fn finish_normed(&mut self, x: Value) -> Result<()> {
        let x = self.rms_norm(x, "output_norm")?;
        self.finish(x)
    }
}
