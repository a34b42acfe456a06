//! The two ends of a model: from tokens to vectors, and from vectors to the result.

use kiln_base::{Error, Result};
use kiln_ir::{Input, Unary, Value};

use crate::models::Output;
use crate::models::net::Net;

/// The linear layers that sentence-transformers puts after pooling. Pooling is linear too, so here
/// they come before it.
const PROJECTIONS: [&str; 2] = ["dense_2", "dense_3"];

impl Net<'_> {
    pub fn embed(&mut self) -> Result<Value> {
        self.embedding("token_embd", Input::Tokens)
    }

    /// Adds the rows of a learned table: of positions, or of segments.
    pub fn add_embedding(&mut self, x: Value, name: &str, by: Input) -> Result<Value> {
        let rows = self.embedding(name, by)?;
        self.add(x, rows)
    }

    pub fn embedding(&mut self, name: &str, by: Input) -> Result<Value> {
        let rows = self.graph.add(by)?;
        self.lookup(&format!("{name}.weight"), rows)
    }

    /// Ends the graph with what was asked for, given the last hidden state.
    pub fn finish(&mut self, x: Value) -> Result<()> {
        self.finish_scaled(x, 1.0)
    }

    /// The same, for a model that multiplies its logits.
    pub fn finish_scaled(&mut self, x: Value, logit_scale: f32) -> Result<()> {
        let cap = self.source.number("final_logit_softcapping")?;
        let result = match self.output {
            Output::Logits => self.logits(x, logit_scale, cap)?,
            Output::Embeddings => self.projected(x)?,
            Output::Scores => self.scores(x)?,
        };
        self.source.skip(&["output"]);
        self.graph.select_outputs(result)?;
        Ok(())
    }

    /// Without an output matrix, the embeddings are tied.
    fn logits(&mut self, x: Value, scale: f32, cap: Option<f32>) -> Result<Value> {
        let is_tied = !self.has("output");
        if is_tied && self.source.has("output.bias") {
            return Err(self.source.bad_tensor("output.weight", "is missing"));
        }
        let logits = self.linear(x, if is_tied { "token_embd" } else { "output" })? * scale;
        self.map(match cap {
            Some(cap) => (logits / cap).apply(Unary::Tanh) * cap,
            None => logits,
        })
    }

    fn projected(&mut self, mut x: Value) -> Result<Value> {
        if Output::declared(&self.source)? == Output::Scores || !self.source.is_causal()? {
            self.source.skip(&["cls", "cls.output"]);
        }
        for name in PROJECTIONS {
            if self.has(name) {
                x = self.linear(x, name)?;
            }
        }
        Ok(x)
    }

    /// An encoder's classifier has a hidden layer, which BERT calls its pooler.
    fn scores(&mut self, mut x: Value) -> Result<Value> {
        if !self.has("cls.output") {
            let fault = "the model has no classifier to rank with; use a reranker";
            return Err(Error::Unsupported(fault.into()));
        }
        if self.has("cls") {
            let hidden = self.linear(x, "cls")?;
            x = self.map(hidden.apply(Unary::Tanh))?;
        } else if !self.source.is_causal()? {
            return Err(Error::Unsupported(
                "the reranker's pooler was dropped in conversion, so its scores would be wrong; \
                 make the file with `kiln convert`"
                    .into(),
            ));
        }
        self.linear(x, "cls.output")
    }
}
