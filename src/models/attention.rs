//! The self-attention block.

use kiln_ir::{Attention, Pairs, Rope, Rotation, Value, Window};

use super::net::Net;
use crate::error::Result;

impl Net<'_> {
    pub fn attention(&mut self, x: Value, pairs: Pairs) -> Result<Value> {
        let heads = self.source.count("attention.head_count")?;
        let kv_heads = self
            .source
            .optional_count("attention.head_count_kv")?
            .unwrap_or(heads);
        let even_share = self.graph[x].width() / heads;
        let size = |key| {
            self.source
                .optional_count(key)
                .map(|size| size.unwrap_or(even_share))
        };
        let (head, value_dim) = (
            size("attention.key_length")?,
            size("attention.value_length")?,
        );

        let q = self.linear(x, "attn_q")?;
        let k = self.linear(x, "attn_k")?;
        let v = self.linear(x, "attn_v")?;
        let widths = [heads * head, kv_heads * head, kv_heads * value_dim];
        if [q, k, v].map(|x| self.graph[x].width()) != widths {
            return Err(self
                .source
                .bad_key("attention.head_count", "does not fit the tensors"));
        }

        let angles = self.angles(head)?;
        let by = Rotation {
            angles,
            head,
            pairs,
        };
        let q = self.graph.add(Rope { x: q, by })?;
        let k = self.graph.add(Rope { x: k, by })?;
        let attention = Attention {
            q,
            keys: self.graph.cached(k, kv_heads, Window::All)?,
            values: self.graph.cached(v, kv_heads, Window::All)?,
            value_dim,
            scale: (head as f32).sqrt().recip(),
            soft_cap: None,
            sinks: None,
            bidirectional: false,
        };
        let mixed = self.graph.add(attention)?;
        self.linear(mixed, "attn_output")
    }
}
