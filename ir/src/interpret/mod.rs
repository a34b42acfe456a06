//! The reference interpreter: slow, scalar and plain. It defines what each operation means, and
//! the backends are tested against it.

mod attention;
mod recurrent;
mod route;
mod sparse;
mod streams;

use std::collections::HashMap;

use half::f16;

use crate::*;

/// Rows of numbers. Indices are held as floats, which is exact at the sizes that types allow.
type Array = Vec<Vec<f32>>;

pub struct Interpreter<'a> {
    graph: &'a Graph,
    context: usize,
    groups: Vec<Window>,
    /// The numbers of each value. A vector is one row, and a stack of matrices is all their rows.
    values: Vec<Array>,
    /// KV cache entries and recurrent states, keyed by the state's declaration and by the slot or
    /// the place among the pages.
    state: HashMap<(Value, usize), Vec<f32>>,
}

impl<'a> Interpreter<'a> {
    /// `tensor` gives all the numbers of the tensor with a name.
    pub fn new(graph: &'a Graph, context: usize, tensor: impl Fn(&str) -> Vec<f32>) -> Self {
        let mut values = vec![Array::new(); graph.value_count()];
        for node in graph.nodes() {
            values[node.results[0].index()] = match &node.op {
                Op::Param(op) => vec![tensor(&op.tensor)[op.start..][..op.width].to_vec()],
                Op::Weight(op) => {
                    let all = tensor(&op.tensor);
                    let row = |r| all[op.source_row(0, r) * op.cols..][..op.cols].to_vec();
                    (0..op.stack * op.rows).map(row).collect()
                }
                _ => continue,
            };
        }
        Self {
            graph,
            context,
            groups: graph.cache_groups(),
            values,
            state: HashMap::new(),
        }
    }

    /// Runs one step, and returns the rows of each wanted output, one after another.
    pub fn run(&mut self, step: &Step) -> Vec<f32> {
        let is_drafting = self.graph.is_drafting(step.wanted);
        let runs = |node: &&Node| node.op.is_leaf() || node.is_draft() == is_drafting;
        for node in self.graph.nodes().iter().filter(runs) {
            for (value, array) in node.results.iter().zip(self.node(node, step)) {
                self.values[value.index()] = array;
            }
        }
        let outputs = self.graph.output_values(step.wanted);
        outputs
            .flat_map(|value| self.array(value).concat())
            .collect()
    }

    fn array(&self, value: Value) -> &Array {
        &self.values[value.index()]
    }

    fn vector(&self, value: Value) -> &[f32] {
        &self.array(value)[0]
    }

    fn hadamard(&self, op: &Hadamard) -> Array {
        let entry = |i: usize, j: usize| op.scale() * (-1f32).powi((i & j).count_ones() as i32);
        let matrix = (0..op.size).map(|i| Vec::from_iter((0..op.size).map(|j| entry(i, j))));
        let matrix = &Vec::from_iter(matrix);
        let row = |x: &Vec<f32>| {
            let runs = x.chunks(op.size);
            (runs.flat_map(|run| matrix.iter().map(|line| dot(line, run)))).collect()
        };
        self.array(op.x).iter().map(row).collect()
    }

    /// The rows of `table` that `indices` names.
    fn pick(&self, table: Value, indices: Value) -> Array {
        let table = self.array(table);
        let row = |index: &Vec<f32>| table[(index[0] as usize).min(table.len() - 1)].clone();
        self.array(indices).iter().map(row).collect()
    }

    fn node(&mut self, node: &Node, step: &Step) -> Vec<Array> {
        let plain = &Epilogue::default();
        let (raw, epilogue) = match &node.op {
            Op::Weight(_) | Op::Param(_) | Op::Cache(_) | Op::Slot(_) => return Vec::new(),
            Op::Input(input) => (column(*input, step), plain),
            Op::FloatInput(op) => {
                let mut all = vec![0.0; step.tokens.len() * op.width];
                step.fill_floats(op, &mut all);
                (all.chunks(op.width).map(<[f32]>::to_vec).collect(), plain)
            }
            Op::Angles(op) => (self.angles(op, step), plain),
            Op::Gather(op) => (self.pick(op.table, op.rows), &op.epilogue),
            Op::Select(op) => (self.pick(op.x, op.rows), plain),
            Op::Slice(op) => {
                let slice = |row: &Vec<f32>| row[op.start..][..op.width].to_vec();
                (self.array(op.x).iter().map(slice).collect(), plain)
            }
            Op::Concat(op) => (self.concat(op), plain),
            Op::Unfold(op) => (self.unfold(op), plain),
            Op::Map(op) => {
                let shape = self.graph[node.results[0]]
                    .rows()
                    .expect("a map gives rows");
                let (rows, width) = (shape.count.at(step.bounds()), shape.width);
                (self.map(&op.expr, &[vec![vec![0.0; width]; rows]]), plain)
            }
            Op::Norm(op) => (self.normalize(self.array(op.x), &op.by), &op.epilogue),
            Op::Rope(op) => (self.rotate(self.array(op.x).clone(), &op.by), plain),
            Op::Write(op) => (self.store(self.array(op.x).clone(), op.cache, step), plain),
            Op::MatMul(op) => return self.matmul(op, step),
            Op::Attention(op) => (self.attention(op, step), plain),
            Op::Route(op) => return self.route(op).into(),
            Op::Sum(op) => {
                let column = |rows: &[Vec<f32>], c: usize| rows.iter().map(|row| row[c]).sum();
                let sum = |rows: &[Vec<f32>]| (0..rows[0].len()).map(|c| column(rows, c)).collect();
                (
                    self.array(op.x).chunks(op.rows).map(sum).collect(),
                    &op.epilogue,
                )
            }
            Op::Conv(op) => (self.conv(op, step), &op.epilogue),
            Op::SsmScan(op) => (self.ssm_scan(op, step), plain),
            Op::DeltaRule(op) => (self.delta_rule(op, step), plain),
            Op::NgramLookup(op) => (self.ngram_lookup(op, step), plain),
            Op::Mix(op) => (self.mix(op), &op.epilogue),
            Op::Sinkhorn(op) => (self.sinkhorn(op), plain),
            Op::Hadamard(op) => (self.hadamard(op), plain),
            Op::Mean(op) => (self.mean(op), plain),
            Op::Pool(op) => (self.pool(op, step), plain),
            Op::Indexer(op) => (self.indexer(op, step), plain),
            Op::SparseAttention(op) => (self.sparse_attention(op, step), plain),
        };
        vec![self.epilogue(epilogue, vec![raw], step)]
    }

    fn angles(&self, op: &Angles, step: &Step) -> Array {
        let divisors = op
            .divisors_for(self.context)
            .map(|value| self.vector(value));
        let row = |position| {
            let mut row = vec![0.0; 2 * op.frequencies.len()];
            op.row(position, divisors, &mut row);
            row
        };
        step.each_position().map(row).collect()
    }

    fn concat(&self, op: &Concat) -> Array {
        let join = |(left, right): (&Vec<f32>, &Vec<f32>)| {
            let heads = left
                .chunks(left.len() / op.heads)
                .zip(right.chunks(right.len() / op.heads));
            heads
                .flat_map(|(left, right)| [left, right].concat())
                .collect()
        };
        self.array(op.left)
            .iter()
            .zip(self.array(op.right))
            .map(join)
            .collect()
    }

    fn unfold(&self, op: &Unfold) -> Array {
        let x = self.array(op.x).concat();
        let vectors: Vec<_> = x.chunks(op.channels).collect();
        let row = |indices: &[f32]| {
            let number = |column| {
                let (tap, channel) = op.source(column);
                match vectors.get(indices[tap] as usize) {
                    Some(vector) if indices[tap] >= 0.0 => vector[channel],
                    _ => 0.0,
                }
            };
            (0..op.taps * op.channels).map(number).collect()
        };
        let indices = self.array(op.indices).concat();
        indices.chunks(op.taps).map(row).collect()
    }

    fn epilogue(&mut self, epilogue: &Epilogue, mut raws: Vec<Array>, step: &Step) -> Array {
        let mut x = match &epilogue.map {
            Some(expr) => self.map(expr, &raws),
            None => raws.remove(0),
        };
        if let Some(by) = &epilogue.rope {
            x = self.rotate(x, by);
        }
        match epilogue.store {
            Some(cache) => self.store(x, cache, step),
            None => x,
        }
    }

    /// Evaluates `expr` for each element. The result has the shape of `raws[0]`.
    fn map(&self, expr: &Expr, raws: &[Array]) -> Array {
        let row = |r: usize| {
            (0..raws[0][r].len())
                .map(|c| self.eval(expr, raws, r, c))
                .collect()
        };
        (0..raws[0].len()).map(row).collect()
    }

    fn eval(&self, expr: &Expr, raws: &[Array], row: usize, col: usize) -> f32 {
        let eval = |expr| self.eval(expr, raws, row, col);
        match expr {
            Expr::Const(number) => *number,
            Expr::Raw(index) => raws[*index][row][col],
            Expr::Value(value) => {
                let is_vector = matches!(self.graph[*value], Type::Vector(_));
                let numbers = &self.array(*value)[if is_vector { 0 } else { row }];
                numbers[col / (raws[0][row].len() / numbers.len())]
            }
            Expr::Unary(function, x) => function.eval(eval(x)),
            Expr::Binary(function, a, b) => function.eval(eval(a), eval(b)),
        }
    }

    fn normalize(&self, x: &Array, by: &Normalize) -> Array {
        let mut x = x.clone();
        for row in &mut x {
            let size = by.group.unwrap_or(row.len());
            for group in row.chunks_mut(size) {
                if by.kind == NormKind::Layer {
                    let mean = dot(group, &vec![1.0; size]) / size as f32;
                    group.iter_mut().for_each(|x| *x -= mean);
                }
                let rms = (dot(group, group) / size as f32 + by.eps).sqrt();
                group.iter_mut().for_each(|x| *x /= rms);
            }
            for (col, x) in row.iter_mut().enumerate() {
                let at = |value| self.vector(value)[col % self.vector(value).len()];
                *x = *x * by.gain.map_or(1.0, at) + by.bias.map_or(0.0, at);
            }
        }
        x
    }

    fn rotate(&self, mut x: Array, by: &Rotation) -> Array {
        for (row, angles) in x.iter_mut().zip(self.array(by.angles)) {
            let (cosines, sines) = angles.split_at(angles.len() / 2);
            for head in row.chunks_mut(by.head) {
                for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
                    let (i, j) = by.pairs.places(pair, cosines.len());
                    (head[i], head[j]) =
                        (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
                }
            }
        }
        x
    }

    /// The key in `state` of a cache's entry.
    fn entry(
        &self,
        cache: Value,
        step: &Step,
        sequence: &Sequence,
        position: usize,
    ) -> (Value, usize) {
        let is_own = |group: &Window| matches!(self.graph[cache], Type::Cache { window, .. } if window == *group);
        let group = self.groups.iter().position(is_own).expect("a cache");
        let page = step.page_table(sequence, group)[position / PAGE] as usize;
        (
            self.graph.state_origin(cache),
            page * PAGE + position % PAGE,
        )
    }

    /// Writes rows to a KV cache. Numbers beyond the range of f16 are clamped to it.
    fn store(&mut self, x: Array, cache: Value, step: &Step) -> Array {
        let largest = f16::MAX.to_f32();
        let round = |x: &f32| f16::from_f32(x.clamp(-largest, largest)).to_f32();
        for sequence in &step.sequences {
            for (row, position) in sequence.tokens() {
                let key = self.entry(cache, step, sequence, position);
                self.state.insert(key, x[row].iter().map(round).collect());
            }
        }
        Array::new()
    }

    fn matmul(&mut self, op: &MatMul, step: &Step) -> Vec<Array> {
        let x = self.array(op.x);
        let x = op
            .norm
            .map_or_else(|| x.clone(), |by| self.normalize(x, &by));
        let branch = |branch: &Branch| {
            let products = branch
                .weights
                .iter()
                .map(|&w| self.product(&x, w, op.stack));
            let products = products.collect();
            self.epilogue(&branch.epilogue, products, step)
        };
        op.branches.iter().map(branch).collect()
    }

    fn product(&self, x: &Array, weight: Value, stack: Stack) -> Array {
        let Type::Matrix { rows, cols, .. } = self.graph[weight] else {
            unreachable!("a weight is a matrix")
        };
        let times = |matrix: usize, x: &[f32]| -> Vec<f32> {
            let matrix = &self.array(weight)[matrix * rows..][..rows];
            matrix.iter().map(|row| dot(row, x)).collect()
        };
        match stack {
            Stack::Single | Stack::Heads => {
                let row = |x: &Vec<f32>| {
                    (0..)
                        .zip(x.chunks(cols))
                        .flat_map(|(h, x)| times(h, x))
                        .collect()
                };
                x.iter().map(row).collect()
            }
            Stack::Experts(experts) => {
                let experts = self.array(experts);
                let row = |r: usize| times(experts[r][0] as usize, &x[r * x.len() / experts.len()]);
                (0..experts.len()).map(row).collect()
            }
        }
    }
}

fn column(input: Input, step: &Step) -> Array {
    match input {
        Input::Tokens => step.tokens.iter().map(|&t| vec![t as f32]).collect(),
        Input::Segments => step.segments().map(|s| vec![s as f32]).collect(),
        Input::IsToken => step.is_token().map(|flag| vec![flag]).collect(),
        Input::Spans => (step.each_span().map(|span| span.map(|at| at as f32).into())).collect(),
        Input::Outputs => step.outputs.iter().map(|&r| vec![r as f32]).collect(),
        Input::Positions | Input::FloatPositions => {
            step.each_position().map(|p| vec![p[0] as f32]).collect()
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let products = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b));
    products.sum::<f64>() as f32
}

/// Adds up the first `dim` numbers of `values`, weighted by the softmax of `scores`. A further
/// score is a sink's.
fn weighted_sum<'a>(
    scores: &[f32],
    values: impl IntoIterator<Item = &'a [f32]>,
    dim: usize,
) -> Vec<f32> {
    let mut mixed = vec![0.0; dim];
    for (value, weight) in values.into_iter().zip(softmax(scores)) {
        (mixed.iter_mut().zip(value)).for_each(|(sum, v)| *sum += weight * v);
    }
    mixed
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let most = scores.iter().copied().fold(f32::MIN, f32::max);
    let weight = |score: &f32| f64::from(score - most).exp();
    let total: f64 = scores.iter().map(weight).sum();
    scores.iter().map(|s| (weight(s) / total) as f32).collect()
}
