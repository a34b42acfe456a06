//! Random graphs, in which any value may be read any number of times.

use fastrand::Rng;

use crate::*;

const WIDTHS: [usize; 2] = [4, 8];

/// The numbers of any tensor that [`graph`] names.
pub fn tensor(name: &str) -> Vec<f32> {
    let mut rng = Rng::with_seed(name.parse().unwrap());
    (0..64).map(|_| rng.f32() - 0.5).collect()
}

pub fn graph(seed: u64) -> Graph {
    let mut maker = Maker {
        rng: Rng::with_seed(seed),
        graph: Graph::default(),
        values: Vec::new(),
    };
    maker.make().unwrap();
    maker.graph
}

struct Maker {
    rng: Rng,
    graph: Graph,
    values: Vec<Value>,
}

impl Maker {
    fn make(&mut self) -> Result<()> {
        let (tokens, table) = (self.graph.add(Input::Tokens)?, self.weight(8, 8)?);
        self.values.push(self.graph.gather(table, tokens)?);
        for _ in 0..self.rng.usize(1..40) {
            self.graph.enter(Layer::Block(self.values.len() as u16 / 4));
            let value = self.node()?;
            self.values.push(value);
        }
        let (left, right) = (self.pick(None), self.values[self.values.len() - 1]);
        let both = self.graph.add(Concat {
            left,
            right,
            heads: 1,
        })?;
        // A second output, which later nodes may read too.
        let extra = self.pick(None);
        for (name, value) in [("first", both), ("second", extra)] {
            let selected = self.graph.select_outputs(value)?;
            self.graph.declare_output(name, selected)?;
        }
        self.graph.verify()
    }

    fn weight(&mut self, rows: usize, cols: usize) -> Result<Value> {
        self.graph.add(Weight {
            tensor: self.rng.u8(..4).to_string(),
            format: "f32".into(),
            stack: 1,
            rows,
            cols,
            view: None,
        })
    }

    /// Usually a recent value, so that there are chains to fuse.
    fn pick(&mut self, like: Option<Value>) -> Value {
        let mut values = self.values.clone();
        values.retain(|&value| like.is_none_or(|like| self.graph[like] == self.graph[value]));
        let reach = [1, 3, values.len()][self.rng.usize(..3)].min(values.len());
        values[values.len() - 1 - self.rng.usize(..reach)]
    }

    fn node(&mut self) -> Result<Value> {
        let x = self.pick(None);
        let (other, width) = (self.pick(Some(x)), self.graph[x].width());
        match self.rng.u8(..10) {
            0 => self.graph.map(x + other),
            1 => self.graph.map(x.apply(Unary::Tanh) * other),
            2 => self.graph.map(x * 2.0 * 0.5),
            3 => {
                let by = Normalize {
                    kind: NormKind::Rms,
                    eps: 0.1,
                    group: self.rng.bool().then_some(4),
                    gain: None,
                    bias: None,
                };
                self.graph.norm(x, by)
            }
            4 => {
                let angles = self.graph.add(Angles {
                    frequencies: vec![1.0, 0.3],
                    magnitude: 1.0,
                    divisors: None,
                    long: None,
                    axes: Vec::new(),
                    lag: 0,
                })?;
                let by = Rotation {
                    angles,
                    head: 4,
                    pairs: Pairs::Halves,
                };
                self.graph.add(Rope { x, by })
            }
            5 => {
                let (q, cache) = (other, self.graph.cached(x, 1, Window::All)?);
                self.graph.add(Attention {
                    q,
                    keys: cache,
                    values: cache,
                    value_dim: width,
                    scale: 0.5,
                    soft_cap: None,
                    sinks: None,
                    bidirectional: false,
                    spans: None,
                    alibi: None,
                    relative_bias: None,
                })
            }
            _ => {
                let rows = WIDTHS[self.rng.usize(..2)];
                let weight = self.weight(rows, width)?;
                self.graph.matmul(x, weight, Stack::Single)
            }
        }
    }
}
