//! A graph under construction, and the smallest steps in building one.

use std::collections::HashMap;

use kiln_base::{Error, Result};
use kiln_ir::{Concat, Expr, Graph, Layer, NormKind, Normalize, Param, Value, Weight, Window};

use super::blocks::{Classifier, Picks};
use super::output::Output;
use super::source::Source;

pub struct Net<'a> {
    pub source: Source<'a>,
    /// The draft head that is still to be added, if one is asked for.
    pub head: Option<Source<'a>>,
    pub graph: Graph,
    /// The model's default output.
    pub output: Output,
    /// The latest key and value caches for each window, for layers that share an earlier layer's KV
    /// cache.
    pub caches: HashMap<Window, [Value; 2]>,
    /// The latest indexer's picks, for layers that share them.
    pub picks: Option<Picks>,
    pub classifier: Classifier,
}

impl<'a> Net<'a> {
    pub fn new(source: Source<'a>, output: Output) -> Self {
        Self {
            source,
            head: None,
            graph: Graph::default(),
            output,
            caches: HashMap::new(),
            picks: None,
            classifier: Classifier::BERT,
        }
    }

    /// Passes `x` through each layer in turn.
    pub fn layers(
        &mut self,
        mut x: Value,
        layer: impl Fn(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.source.layers()? {
            self.source.layer = Some(index);
            self.graph.enter(Layer::Block(index as u16));
            x = layer(self, x)?;
        }
        self.source.layer = None;
        self.graph.enter(Layer::Output);
        Ok(x)
    }

    /// The index of the layer that is being built.
    pub fn layer(&self) -> usize {
        self.source.layer.unwrap_or(0)
    }

    /// Whether there is a `NAME.weight`.
    pub fn has(&self, name: &str) -> bool {
        self.source.has(&format!("{name}.weight"))
    }

    pub fn width(&self, x: Value) -> usize {
        self.graph[x].width()
    }

    pub fn map(&mut self, expr: Expr) -> Result<Value> {
        Ok(self.graph.map(expr)?)
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.check_same_width(a, b)?;
        self.map(a + b)
    }

    /// Checks two widths, because a map would broadcast the narrower value and so hide a tensor of
    /// the wrong size.
    pub fn check_same_width(&self, a: Value, b: Value) -> Result<()> {
        let (a, b) = (self.width(a), self.width(b));
        if a == b {
            return Ok(());
        }
        let layer = self.source.layer;
        let place = layer.map_or(String::new(), |layer| format!(" in layer {layer}"));
        Err(Error::Corrupt(format!(
            "the model's shapes do not fit together (widths {a} and {b} meet{place})"
        )))
    }

    /// Concatenates each head of `left` with the same head of `right`.
    pub fn concat(&mut self, left: Value, right: Value, heads: usize) -> Result<Value> {
        Ok(self.graph.add(Concat { left, right, heads })?)
    }

    /// Describes a whole tensor as a weight, without adding it to the graph.
    pub fn matrix(&mut self, name: &str) -> Result<Weight> {
        let tensor = self.source.tensor(name)?;
        Ok(Weight {
            tensor: self.source.name_in_graph(tensor),
            format: tensor.format.name.into(),
            stack: tensor.dims.iter().skip(2).product(),
            rows: tensor.dims.get(1).copied().unwrap_or(1),
            cols: tensor.dims[0],
            view: None,
        })
    }

    /// Gathers the rows of a tensor whose indices are in `rows`.
    pub fn lookup(&mut self, name: &str, rows: Value) -> Result<Value> {
        let table = self.matrix(name)?;
        let table = self.graph.add(table)?;
        Ok(self.graph.gather(table, rows)?)
    }

    /// Describes a whole tensor as a vector, without adding it to the graph.
    pub fn vector(&mut self, name: &str) -> Result<Param> {
        let tensor = self.source.tensor(name)?;
        Ok(Param {
            tensor: self.source.name_in_graph(tensor),
            start: 0,
            width: tensor.dims.iter().product(),
        })
    }

    pub fn param(&mut self, name: &str) -> Result<Value> {
        let param = self.vector(name)?;
        Ok(self.graph.add(param)?)
    }

    pub fn optional_param(&mut self, name: &str) -> Result<Option<Value>> {
        self.source.has(name).then(|| self.param(name)).transpose()
    }

    /// A norm of whole rows with the model's epsilon, and no gain.
    pub fn plain_norm(&self, kind: NormKind) -> Result<Normalize> {
        let key = match kind {
            NormKind::Rms => "attention.layer_norm_rms_epsilon",
            NormKind::Layer => "attention.layer_norm_epsilon",
        };
        let eps = self.source.any_number(key)?;
        Ok(Normalize {
            kind,
            eps: eps.ok_or_else(|| self.source.bad_key(key, "is missing"))?,
            group: None,
            gain: None,
            bias: None,
        })
    }

    /// Normalises `x` as `by` says, with the gain `NAME.weight`, and `NAME.bias` if there is one.
    pub fn norm(&mut self, x: Value, name: &str, by: Normalize) -> Result<Value> {
        let gain = Some(self.param(&format!("{name}.weight"))?);
        let bias = self.optional_param(&format!("{name}.bias"))?;
        Ok(self.graph.norm(x, Normalize { gain, bias, ..by })?)
    }

    pub fn rms_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.norm(x, name, self.plain_norm(NormKind::Rms)?)
    }

    pub fn layer_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.norm(x, name, self.plain_norm(NormKind::Layer)?)
    }

    /// An RMS norm of each run of `group` numbers alone.
    pub fn group_norm(&mut self, x: Value, name: &str, group: usize) -> Result<Value> {
        let (group, whole) = (Some(group), self.plain_norm(NormKind::Rms)?);
        self.norm(x, name, Normalize { group, ..whole })
    }
}
