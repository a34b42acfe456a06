//! The typing rules. What they accept, a kernel may rely on without checking again.

use crate::*;

type Typed<T> = Result<T, String>;

/// The most numbers in a vector or a state, and rows in a matrix.
const MAX_WIDTH: usize = 1 << 24;
/// The most rows in a table of n-grams.
const MAX_TABLE: usize = 1 << 31;
/// The most numbers in a row of activations, of which a kernel may hold dozens in each thread.
const MAX_ROW: usize = 1 << 21;
/// The most numbers in a head of attention or of a recurrence.
const MAX_HEAD: usize = 1024;
/// The most rows of experts for one token.
const MAX_FACTOR: usize = 64;
/// The same for what is unfolded, which may be the positions of a spectrogram under one token.
const MAX_UNFOLDED_FACTOR: usize = 1024;

macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if $condition {} else { return Err(format!($($fault)*)) }
    };
}

mod sparse;
mod streams;

pub(crate) fn result_types(graph: &Graph, op: &Op) -> Typed<Vec<Type>> {
    let rules = TypingRules(graph);
    let types = match op {
        Op::Input(input) => vec![input_type(*input)],
        Op::FloatInput(op) => {
            require!(
                crate::interface::is_name(&op.name),
                "its name is not a word"
            );
            vec![Type::Rows(floats(Dim::TOKENS, op.width))]
        }
        Op::Angles(op) => vec![rules.angles(op)?],
        Op::Weight(op) => vec![weight(op)?],
        Op::Param(op) => vec![Type::Vector(op.width)],
        Op::Cache(op) => vec![cache(op)?],
        Op::Slot(op) => vec![Type::Slot(op.width)],
        Op::Gather(op) => vec![rules.gather(op)?],
        Op::Select(op) => vec![rules.select(op)?],
        Op::Slice(op) => vec![rules.slice(op)?],
        Op::Concat(op) => vec![rules.concat(op)?],
        Op::Unfold(op) => vec![rules.unfold(op)?],
        Op::Map(op) => vec![rules.map(op)?],
        Op::Norm(op) => vec![rules.norm(op)?],
        Op::Rope(op) => vec![Type::Rows(rules.rope(rules.floats(op.x)?, &op.by)?)],
        Op::Write(op) => vec![rules.store(rules.floats(op.x)?, op.cache)?],
        Op::MatMul(op) => rules.matmul(op)?,
        Op::Attention(op) => vec![rules.attention(op)?],
        Op::Route(op) => rules.route(op)?,
        Op::Sum(op) => vec![rules.sum(op)?],
        Op::Conv(op) => rules.conv(op)?,
        Op::SsmScan(op) => {
            let (shape, heads) = (&op.shape, op.shape.heads);
            let types = rules.recurrence(shape, op.xbc, op.dt, op.slot)?;
            if (shape.value_dim, shape.key_heads, graph[op.a])
                != (1, 1, Type::Vector(heads * shape.key_dim))
            {
                rules.vector(op.a, heads)?;
            }
            rules.vector(op.d, heads)?;
            types
        }
        Op::DeltaRule(op) => {
            let types = rules.recurrence(&op.shape, op.qkv, op.beta, op.slot)?;
            if rules.per_token(op.decay)? != op.shape.heads * op.shape.key_dim {
                rules.exactly(op.decay, graph[op.beta])?;
            }
            types
        }
        Op::NgramLookup(op) => rules.ngram_lookup(op)?,
        Op::Mix(op) => vec![rules.mix(op)?],
        Op::Sinkhorn(op) => vec![rules.sinkhorn(op)?],
        Op::Mean(op) => vec![rules.mean(op)?],
        Op::Hadamard(Hadamard { x, size }) => {
            let x = rules.floats(*x)?;
            require!(
                size.is_power_of_two() && Hadamard::SIZES.contains(size) && divides(*size, x.width),
                "there is no transform of size {size} for {}",
                Type::Rows(x)
            );
            vec![Type::Rows(x)]
        }
        Op::Pool(op) => rules.pool(op)?,
        Op::Indexer(op) => vec![rules.indexer(op)?],
        Op::SparseAttention(op) => vec![rules.sparse_attention(op)?],
    };
    for ty in &types {
        let most = if matches!(ty, Type::Rows(_) | Type::Cache { .. }) {
            MAX_ROW
        } else {
            MAX_WIDTH
        };
        require!(
            (1..=most).contains(&ty.width()),
            "{ty} is empty or too wide"
        );
    }
    Ok(types)
}

fn floats(count: Dim, width: usize) -> Rows {
    let dtype = Dtype::F32;
    Rows {
        dtype,
        count,
        width,
    }
}

fn indices(count: Dim) -> Rows {
    Rows {
        dtype: Dtype::U32,
        ..floats(count, 1)
    }
}

fn divides(part: usize, whole: usize) -> bool {
    part > 0 && whole.is_multiple_of(part)
}

fn input_type(input: Input) -> Type {
    Type::Rows(match input {
        Input::Tokens | Input::Positions | Input::Segments => indices(Dim::TOKENS),
        Input::FloatPositions | Input::IsToken => floats(Dim::TOKENS, 1),
        Input::Spans => Rows {
            width: 2,
            ..indices(Dim::TOKENS)
        },
        Input::Outputs => indices(Dim::OUTPUTS),
    })
}

fn weight(op: &Weight) -> Typed<Type> {
    let (stack, rows, cols) = (op.stack, op.rows, op.cols);
    let total = stack.saturating_mul(rows);
    require!(
        (1..=MAX_TABLE).contains(&total),
        "{total} rows are none or too many"
    );
    if let Some(RowView { start, len, period }) = op.view {
        let fits = divides(len, total) && start.saturating_add(len) <= period;
        require!(fits && period <= MAX_WIDTH, "the view does not fit");
    }
    Ok(Type::Matrix { stack, rows, cols })
}

fn cache(op: &Cache) -> Typed<Type> {
    let (heads, dim, window, stride) = (op.heads, op.dim, op.window, op.stride);
    require!(divides(stride, PAGE), "a stride of {stride} is impossible");
    require!(dim <= MAX_HEAD, "a head of {dim} is over {MAX_HEAD}");
    if let Window::Sliding(size) | Window::Chunked(size) = window {
        require!(
            (1..=1 << 30).contains(&size),
            "a window of {size} is impossible"
        );
    }
    Ok(Type::Cache { heads, dim, window })
}

struct TypingRules<'a>(&'a Graph);

impl TypingRules<'_> {
    fn mismatch<T>(&self, value: Value, expected: impl std::fmt::Display) -> Typed<T> {
        Err(format!("%{} is {}, not {expected}", value.0, self.0[value]))
    }

    fn exactly(&self, value: Value, expected: Type) -> Typed<()> {
        match self.0[value] == expected {
            true => Ok(()),
            false => self.mismatch(value, expected),
        }
    }

    fn vector(&self, value: Value, width: usize) -> Typed<()> {
        self.exactly(value, Type::Vector(width))
    }

    fn floats(&self, value: Value) -> Typed<Rows> {
        match self.0[value] {
            Type::Rows(rows) if rows.dtype == Dtype::F32 => Ok(rows),
            _ => self.mismatch(value, "rows of f32"),
        }
    }

    /// The width of a value that has a row for each token.
    fn per_token(&self, value: Value) -> Typed<usize> {
        let width = self.0[value].width();
        self.exactly(value, Type::Rows(floats(Dim::TOKENS, width)))?;
        Ok(width)
    }

    fn indices(&self, value: Value) -> Typed<Dim> {
        match self.0[value] {
            Type::Rows(rows) if rows == indices(rows.count) => Ok(rows.count),
            _ => self.mismatch(value, "a column of indices"),
        }
    }

    fn angles(&self, op: &Angles) -> Typed<Type> {
        let finite = op.frequencies.iter().all(|f| f.is_finite()) && op.magnitude.is_finite();
        require!(finite, "a frequency or the magnitude is not finite");
        let is_axis = |&axis: &usize| axis < Position::default().len();
        require!(
            [0, op.frequencies.len()].contains(&op.axes.len()) && op.axes.iter().all(is_axis),
            "it needs an axis from 0 to 2 for each frequency, or none"
        );
        let long = op.long.as_ref().map(|long| long.divisors);
        for divisors in op.divisors.into_iter().chain(long) {
            self.vector(divisors, op.frequencies.len())?;
        }
        Ok(Type::Rows(floats(Dim::TOKENS, 2 * op.frequencies.len())))
    }

    fn expr(&self, expr: &Expr, result: Rows, raws: usize) -> Typed<()> {
        require!(expr.is_within_limits(), "the expression is too large");
        for line in expr.flatten() {
            match line {
                Instruction::Const(number) => {
                    require!(number.is_finite(), "{number} is not finite")
                }
                Instruction::Raw(index) => require!(index < raws, "there is no ${index} here"),
                Instruction::Value(value) => {
                    let ty = self.0[value];
                    let rows = Type::Rows(floats(result.count, ty.width()));
                    let has_rows = ty == rows || matches!(ty, Type::Vector(_));
                    if !has_rows || !divides(ty.width(), result.width) {
                        return self.mismatch(value, format!("like {}", Type::Rows(result)));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn rope(&self, x: Rows, by: &Rotation) -> Typed<Rows> {
        let is_angles = matches!(self.0.op_of(by.angles), Op::Angles(_));
        require!(is_angles, "%{} is not angles", by.angles.0);
        let (rotated, head) = (self.0[by.angles].width(), by.head);
        require!(
            x.count == Dim::TOKENS
                && divides(head, x.width)
                && (rotated..=MAX_HEAD).contains(&head),
            "cannot rotate {rotated} of every {head} numbers in {}",
            Type::Rows(x)
        );
        Ok(x)
    }

    fn store(&self, x: Rows, cache: Value) -> Typed<Type> {
        match self.0[cache] {
            ty @ Type::Cache { .. } if x == floats(Dim::TOKENS, ty.width()) => Ok(ty),
            _ => self.mismatch(cache, format!("a cache for {}", Type::Rows(x))),
        }
    }

    fn epilogue(&self, epilogue: &Epilogue, raw: Rows, raws: usize) -> Typed<Type> {
        match &epilogue.map {
            Some(expr) => self.expr(expr, raw, raws)?,
            None => require!(raws == 1, "two weights need a map to combine them"),
        }
        if let Some(by) = &epilogue.rope {
            self.rope(raw, by)?;
        }
        (epilogue.store).map_or(Ok(Type::Rows(raw)), |cache| self.store(raw, cache))
    }

    /// The rows and the columns of a single matrix.
    fn table(&self, table: Value) -> Typed<(usize, usize)> {
        match self.0[table] {
            Type::Matrix {
                stack: 1,
                rows,
                cols,
            } => Ok((rows, cols)),
            _ => self.mismatch(table, "one matrix"),
        }
    }

    fn gather(&self, op: &Gather) -> Typed<Type> {
        let (rows, cols) = self.table(op.table)?;
        require!(rows <= MAX_WIDTH, "{rows} rows are too many");
        self.epilogue(&op.epilogue, floats(self.indices(op.rows)?, cols), 1)
    }

    fn ngram_lookup(&self, op: &NgramLookup) -> Typed<Vec<Type>> {
        let ((rows, cols), hash) = (self.table(op.table)?, &op.hash);
        let inputs = [op.tokens, op.is_token].map(|value| self.0.op_of(value));
        require!(
            inputs == [&Op::Input(Input::Tokens), &Op::Input(Input::IsToken)],
            "it does not read the step's tokens"
        );
        let (order, heads) = (hash.multipliers.len(), hash.sizes.len());
        require!(
            (2..=NgramHash::MAX_ORDER).contains(&order)
                && divides(order - 1, heads)
                && heads <= NgramHash::MAX_HEADS
                && heads == hash.offsets.len(),
            "{heads} heads do not fit n-grams of up to {order} tokens"
        );
        let fits =
            |(&offset, &size): (&usize, &usize)| size > 0 && offset.saturating_add(size) <= rows;
        require!(
            hash.offsets.iter().zip(&hash.sizes).all(fits)
                && hash.boundary.max(hash.media) < MAX_WIDTH,
            "a head is outside the table, or a token is impossible"
        );
        self.exactly(op.slot, Type::Slot(order - 1))?;
        let looked_up = Type::Rows(floats(Dim::TOKENS, heads * cols));
        Ok(vec![looked_up, self.0[op.slot]])
    }

    fn select(&self, op: &Select) -> Typed<Type> {
        let is_outputs = *self.0.op_of(op.rows) == Op::Input(Input::Outputs);
        require!(is_outputs, "%{} is not the outputs", op.rows.0);
        Ok(Type::Rows(floats(Dim::OUTPUTS, self.per_token(op.x)?)))
    }

    fn slice(&self, op: &Slice) -> Typed<Type> {
        let (x, end) = (self.floats(op.x)?, op.start.saturating_add(op.width));
        require!(end <= x.width, "column {end} is outside {}", x.width);
        Ok(Type::Rows(floats(x.count, op.width)))
    }

    fn concat(&self, op: &Concat) -> Typed<Type> {
        let (left, right, heads) = (self.floats(op.left)?, self.floats(op.right)?, op.heads);
        require!(
            left.count == right.count && divides(heads, left.width) && divides(heads, right.width),
            "the operands do not have the same rows and {heads} heads"
        );
        Ok(Type::Rows(floats(left.count, left.width + right.width)))
    }

    fn unfold(&self, op: &Unfold) -> Typed<Type> {
        let (x, indices) = (self.floats(op.x)?, self.floats(op.indices)?);
        let (channels, taps) = (op.channels, op.taps);
        require!(
            divides(channels, x.width) && divides(taps, indices.width),
            "the operands are not made of {channels} channels and {taps} taps"
        );
        let factor = indices.count.factor.saturating_mul(indices.width / taps);
        let width = taps.saturating_mul(channels);
        require!(
            factor <= MAX_UNFOLDED_FACTOR && factor.saturating_mul(width) <= MAX_ROW,
            "{factor} rows of {width} are too much for one token"
        );
        let symbol = indices.count.symbol;
        Ok(Type::Rows(floats(Dim { symbol, factor }, width)))
    }

    fn map(&self, op: &Map) -> Typed<Type> {
        require!(op.expr.is_within_limits(), "the expression is too large");
        let types: Vec<_> = op.expr.values().iter().map(|&v| self.0[v]).collect();
        let rows = types.iter().find_map(|ty| ty.rows());
        let count = rows.ok_or("no operand has rows")?.count;
        let result = floats(count, types.iter().map(|ty| ty.width()).fold(0, usize::max));
        self.expr(&op.expr, result, 0)?;
        Ok(Type::Rows(result))
    }

    fn normalize(&self, x: Rows, by: &Normalize) -> Typed<()> {
        let (group, eps) = (by.group.unwrap_or(x.width), by.eps);
        require!(
            divides(group, x.width),
            "{group} does not divide {}",
            x.width
        );
        require!(eps >= 0.0 && eps.is_finite(), "the epsilon is {eps}");
        for vector in by.gain.into_iter().chain(by.bias) {
            self.vector(vector, group)
                .or(self.vector(vector, x.width))?;
        }
        Ok(())
    }

    fn norm(&self, op: &Norm) -> Typed<Type> {
        let x = self.floats(op.x)?;
        self.normalize(x, &op.by)?;
        self.epilogue(&op.epilogue, x, 1)
    }

    fn matmul(&self, op: &MatMul) -> Typed<Vec<Type>> {
        let (x, branches) = (self.floats(op.x)?, op.branches.len());
        require!(
            (1..=MatMul::MAX_BRANCHES).contains(&branches),
            "it has {branches} branches"
        );
        if let Some(by) = &op.norm {
            let is_whole = by.group.is_none() && op.stack != Stack::Heads;
            require!(is_whole, "only whole rows can be normalised here");
            self.normalize(x, by)?;
        }
        let branch = |branch| self.branch(x, op.stack, branch);
        let types = op.branches.iter().map(branch).collect::<Typed<_>>()?;
        let cols = |branch: &Branch| self.0[branch.weights[0]].width();
        let is_cut_alike = op.branches.iter().all(|b| cols(b) == cols(&op.branches[0]));
        require!(
            is_cut_alike,
            "the branches cut the input into different heads"
        );
        Ok(types)
    }

    fn branch(&self, x: Rows, how: Stack, branch: &Branch) -> Typed<Type> {
        let (&[weight] | &[weight, _]) = &branch.weights[..] else {
            return Err("a branch has one weight or two".into());
        };
        let ty @ Type::Matrix { stack, rows, cols } = self.0[weight] else {
            return self.mismatch(weight, "a matrix");
        };
        require!(stack * rows <= MAX_WIDTH, "{ty} has too many rows");
        (branch.weights.iter()).try_for_each(|&other| self.exactly(other, ty))?;
        let (fits, raw) = match how {
            Stack::Single => (stack == 1 && cols == x.width, floats(x.count, rows)),
            Stack::Heads => (stack * cols == x.width, floats(x.count, stack * rows)),
            Stack::Experts(experts) => {
                let count = self.indices(experts)?;
                let is_routed = matches!(self.0.op_of(experts), Op::Route(route)
                    if self.0[route.logits].width() == stack);
                require!(
                    is_routed,
                    "%{} is no choice among {stack} experts",
                    experts.0
                );
                let repeats =
                    count.symbol == x.count.symbol && divides(x.count.factor, count.factor);
                (repeats && cols == x.width, floats(count, rows))
            }
        };
        require!(fits, "cannot multiply {} by {ty}", Type::Rows(x));
        let is_placed = branch.epilogue.rope.is_some() || branch.epilogue.store.is_some();
        require!(
            how == Stack::Single || !is_placed,
            "a stack's epilogue is only a map"
        );
        self.epilogue(&branch.epilogue, raw, branch.weights.len())
    }

    /// The heads of a cache of keys, their size and its window.
    fn keys_and_values(
        &self,
        keys: Value,
        values: Value,
        value_dim: usize,
    ) -> Typed<(usize, usize, Window)> {
        let Type::Cache { heads, dim, window } = self.0[keys] else {
            return self.mismatch(keys, "a cache");
        };
        if !matches!(self.0[values], Type::Cache { heads: h, dim: d, window: w }
            if (h, w) == (heads, window) && d >= value_dim)
        {
            return self.mismatch(values, "a cache that matches the keys");
        }
        Ok((heads, dim, window))
    }

    /// The result of attention to keys with `heads` heads of `dim`.
    fn attended(
        &self,
        q: Value,
        (heads, dim): (usize, usize),
        value_dim: usize,
        sinks: Option<Value>,
    ) -> Typed<Type> {
        let width = self.per_token(q)?;
        require!(
            divides(heads * dim, width),
            "{width} is no multiple of {heads} heads of {dim}"
        );
        (sinks.iter()).try_for_each(|&sinks| self.vector(sinks, width / dim))?;
        Ok(Type::Rows(floats(Dim::TOKENS, width / dim * value_dim)))
    }

    fn attention(&self, op: &Attention) -> Typed<Type> {
        let (heads, dim, window) = self.keys_and_values(op.keys, op.values, op.value_dim)?;
        require!(
            [op.keys, op.values].map(|cache| self.0.cache_stride(cache)) == [1; 2],
            "a cache does not keep every position"
        );
        let alibi = op.alibi.unwrap_or(1.0);
        let numbers = [op.scale, op.soft_cap.unwrap_or(1.0), alibi];
        require!(
            numbers.iter().all(|x| x.is_normal()) && alibi > 0.0,
            "the scale, the cap or the bias is impossible"
        );
        let is_spans = |spans| *self.0.op_of(spans) == Op::Input(Input::Spans);
        require!(
            (op.spans).is_none_or(|spans| is_spans(spans) && !matches!(window, Window::Chunked(_))),
            "its spans are not the step's, or its window is chunked"
        );
        let result = self.attended(op.q, (heads, dim), op.value_dim, op.sinks)?;
        if let Some(bias) = op.relative_bias {
            require!(op.alibi.is_none(), "it has two biases for positions");
            self.vector(bias, Attention::BUCKETS * (self.per_token(op.q)? / dim))?;
        }
        Ok(result)
    }

    fn route(&self, op: &Route) -> Typed<Vec<Type>> {
        let (logits, top) = (self.floats(op.logits)?, op.top);
        let mut eligible = logits.width;
        require!(
            eligible <= Route::MAX_EXPERTS,
            "{eligible} experts are too many"
        );
        (op.bias.iter()).try_for_each(|&bias| self.vector(bias, eligible))?;
        if let Some(ExpertGroups { count, top, best }) = op.groups {
            require!(
                divides(count, eligible)
                    && top <= count
                    && (1..=2).contains(&best)
                    && best <= eligible / count,
                "cannot choose {top} of {count} groups of {eligible} experts"
            );
            eligible = eligible / count * top;
        }
        if let Some(given) = op.given {
            self.exactly(given, Type::Rows(floats(logits.count, top)))?;
            require!(
                op.gating != Gating::Softmax && op.bias.is_none() && op.groups.is_none(),
                "experts that are given have no softmax, bias or groups"
            );
        }
        let factor = logits.count.factor.saturating_mul(top);
        let is_possible = (1..=eligible).contains(&top) && factor <= MAX_FACTOR;
        require!(is_possible, "cannot choose {top} of {eligible} experts");
        let symbol = logits.count.symbol;
        let count = Dim { symbol, factor };
        Ok(vec![
            Type::Rows(indices(count)),
            Type::Rows(floats(count, 1)),
        ])
    }

    fn sum(&self, op: &Sum) -> Typed<Type> {
        let mut x = self.floats(op.x)?;
        require!(
            divides(op.rows, x.count.factor) && op.rows <= MAX_FACTOR,
            "{} does not divide {}",
            op.rows,
            x.count
        );
        x.count.factor /= op.rows;
        self.epilogue(&op.epilogue, x, 1)
    }

    fn conv(&self, op: &Conv) -> Typed<Vec<Type>> {
        let width = self.per_token(op.x)?;
        let taps = self.0[op.taps].width() / width;
        require!(
            (2..=Conv::MAX_TAPS).contains(&taps),
            "{taps} taps are too few or too many"
        );
        self.vector(op.taps, taps * width)?;
        let history = op.dilation.saturating_mul(taps - 1);
        require!(
            (1..=Conv::MAX_HISTORY).contains(&history),
            "a dilation of {} is impossible",
            op.dilation
        );
        self.exactly(op.slot, Type::Slot(history * width))?;
        let only_maps = op.epilogue.rope.is_none() && op.epilogue.store.is_none();
        require!(only_maps, "a convolution's epilogue is only a map");
        let y = self.epilogue(&op.epilogue, floats(Dim::TOKENS, width), 1)?;
        Ok(vec![y, self.0[op.slot]])
    }

    fn recurrence(
        &self,
        shape: &Recurrence,
        x: Value,
        gate: Value,
        slot: Value,
    ) -> Typed<Vec<Type>> {
        self.exactly(slot, Type::Slot(shape.slot_width()))?;
        let is_small = shape.key_dim.max(shape.value_dim) <= MAX_HEAD;
        require!(
            divides(shape.key_heads, shape.heads) && is_small,
            "{shape:?} is impossible"
        );
        let per_token = |width| Type::Rows(floats(Dim::TOKENS, width));
        let values = shape.heads * shape.value_dim;
        self.exactly(x, per_token(values + 2 * shape.key_heads * shape.key_dim))?;
        self.exactly(gate, per_token(shape.heads))?;
        Ok(vec![per_token(values), self.0[slot]])
    }
}
