//! The feed-forward block.

use kiln_ir::{Unary, Value};

use super::net::Net;
use crate::error::Result;

impl Net<'_> {
    pub fn feed_forward(&mut self, x: Value, activation: Unary) -> Result<Value> {
        let gate = self.linear(x, "ffn_gate")?;
        let up = self.linear(x, "ffn_up")?;
        let hidden = self.graph.map(gate.apply(activation) * up)?;
        self.linear(hidden, "ffn_down")
    }
}
