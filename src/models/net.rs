//! A graph under construction, and the small blocks that every family uses.

use kiln_ir::{Graph, Input, NormKind, Normalize, Param, Stack, Value, Weight};

use super::source::Source;
use crate::error::{Error, Result};

pub struct Net<'a> {
    pub source: Source<'a>,
    pub graph: Graph,
}

/// A model's tensors and keys decide the graph, so a graph that is ill-typed means a bad model.
impl From<kiln_ir::Error> for Error {
    fn from(error: kiln_ir::Error) -> Self {
        Self::Corrupt(format!("the model's shapes do not fit together ({error})"))
    }
}

impl<'a> Net<'a> {
    pub fn new(source: Source<'a>) -> Self {
        let graph = Graph::default();
        Self { source, graph }
    }

    pub fn finish(self) -> Result<Graph> {
        self.source.check_all_used()?;
        self.graph.verify()?;
        Ok(self.graph)
    }

    /// Passes `x` through each layer in turn.
    pub fn layers(
        &mut self,
        mut x: Value,
        layer: impl Fn(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.source.count("block_count")? {
            self.source.layer = Some(index);
            x = layer(self, x)?;
        }
        self.source.layer = None;
        Ok(x)
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        Ok(self.graph.map(a + b)?)
    }

    pub fn weight(&mut self, name: &str) -> Result<Value> {
        let tensor = self.source.tensor(name)?;
        Ok(self.graph.add(Weight {
            tensor: tensor.name.clone(),
            format: tensor.format.name.into(),
            stack: tensor.dims.iter().skip(2).product(),
            rows: tensor.dims.get(1).copied().unwrap_or(1),
            cols: tensor.dims[0],
            view: None,
        })?)
    }

    pub fn param(&mut self, name: &str) -> Result<Value> {
        let tensor = self.source.tensor(name)?;
        Ok(self.graph.add(Param {
            tensor: tensor.name.clone(),
            start: 0,
            width: tensor.dims.iter().product(),
        })?)
    }

    pub fn optional_param(&mut self, name: &str) -> Result<Option<Value>> {
        self.source.has(name).then(|| self.param(name)).transpose()
    }

    /// `NAME.weight`, and `NAME.bias` if there is one.
    pub fn linear(&mut self, x: Value, name: &str) -> Result<Value> {
        let weight = self.weight(&format!("{name}.weight"))?;
        let y = self.graph.matmul(x, weight, Stack::Single)?;
        let bias = self.optional_param(&format!("{name}.bias"))?;
        bias.map_or(Ok(y), |bias| self.add(y, bias))
    }

    pub fn rms_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let by = Normalize {
            kind: NormKind::Rms,
            eps: self.source.require("attention.layer_norm_rms_epsilon")?,
            group: None,
            gain: Some(self.param(&format!("{name}.weight"))?),
            bias: None,
        };
        Ok(self.graph.norm(x, by)?)
    }

    pub fn embed(&mut self) -> Result<Value> {
        let tokens = self.graph.add(Input::Tokens)?;
        let table = self.weight("token_embd.weight")?;
        Ok(self.graph.gather(table, tokens)?)
    }

    /// Ends the graph. Without an output matrix, the embeddings are tied.
    pub fn logits(&mut self, x: Value) -> Result<()> {
        let name = if self.source.has("output.weight") {
            "output"
        } else {
            "token_embd"
        };
        let logits = self.linear(x, name)?;
        self.graph.select_outputs(logits)?;
        Ok(())
    }
}
