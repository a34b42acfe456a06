//! Epilogues: the map, the rotation and the store that end a kernel.
//!
//! A kernel always does the map. If it cannot also *place* the result (rotate and store it),
//! because numbers that belong together are in different threads or the cache is quantised or has
//! several shards, it writes to scratch memory and a map kernel follows.

use kiln_ir::{Binary, Epilogue, Expr, Instruction, Pairs, Rotation, Rows, Unary, Value};

use super::Lowering;
use super::buffers::Scratch;
use super::cache::CacheShard;
use super::kernel::{Bindings, Vector, View};
use crate::wgsl::Source;

/// What one kernel does with its raw results.
#[derive(Clone)]
pub struct Finish {
    pub shape: Rows,
    map: Vec<Instruction>,
    operands: Vec<(Value, Operand)>,
    pub rope: Option<Rope>,
    pub to: Destination,
}

#[derive(Clone, Copy)]
enum Operand {
    Rows(View),
    Vector(Vector),
}

#[derive(Clone, Copy)]
pub struct Rope {
    angles: View,
    pub head: usize,
    pub pairs: usize,
    pub is_halves: bool,
}

#[derive(Clone)]
pub enum Destination {
    Rows(View),
    Cache(CacheShard),
}

/// What a kernel has to offer its epilogue.
pub struct Host {
    pub branch: usize,
    /// The bindings that the kernel needs besides those of the map's rows.
    pub bindings: usize,
    pub can_place: bool,
}

/// The rest of an epilogue, for [`Lowering::place`].
#[must_use]
pub struct Unplaced {
    pub from: View,
    pub rope: Option<Rotation>,
    pub result: Value,
}

impl Lowering<'_> {
    pub(super) fn rotation(&mut self, by: Rotation) -> Rope {
        let angles = self.view(by.angles);
        Rope {
            angles,
            head: by.head,
            pairs: angles.width / 2,
            is_halves: by.pairs == Pairs::Halves,
        }
    }

    /// Where `result` goes: one place, or each shard of a cache.
    pub(super) fn destinations(&mut self, result: Value) -> Vec<Destination> {
        match self.graph[result].is_state() {
            true => self
                .cache(result)
                .into_iter()
                .map(Destination::Cache)
                .collect(),
            false => vec![Destination::Rows(self.view(result))],
        }
    }

    pub(super) fn finish(
        &mut self,
        epilogue: &Epilogue,
        result: Value,
        host: Host,
    ) -> (Finish, Option<Unplaced>) {
        let shape = self.shape(result);
        let mut destinations = self.destinations(result);
        let is_plain = epilogue.rope.is_none() && epilogue.store.is_none();
        let is_simple = match &destinations[..] {
            [Destination::Rows(_)] => true,
            [Destination::Cache(cache)] => !cache.is_quantized(),
            _ => false,
        };
        let (mut finish, rest) = if is_plain || (host.can_place && is_simple) {
            let mut finish = Finish::plain(shape, destinations.remove(0));
            finish.rope = epilogue.rope.map(|by| self.rotation(by));
            (finish, None)
        } else {
            let from = self.scratch(Scratch::Unplaced(host.branch), shape);
            let rest = Unplaced {
                from,
                rope: epilogue.rope,
                result,
            };
            (Finish::plain(shape, Destination::Rows(from)), Some(rest))
        };
        if let Some(expr) = &epilogue.map {
            self.set_map(&mut finish, expr);
            if host.bindings + finish.row_operands() > self.target.storage_buffers {
                self.pack_operands(&mut finish, host.branch);
            }
        }
        (finish, rest)
    }

    pub(super) fn set_map(&mut self, finish: &mut Finish, expr: &Expr) {
        let operand = |value: Value| match self.graph[value].rows() {
            Some(_) => (value, Operand::Rows(self.view(value))),
            None => (value, Operand::Vector(self.vector(value))),
        };
        finish.operands = expr.values().into_iter().map(operand).collect();
        finish.map = expr.flatten();
    }

    /// Copies the rows that a map reads into one buffer, for a device with too few bindings.
    fn pack_operands(&mut self, finish: &mut Finish, branch: usize) {
        let views = finish
            .operands
            .iter_mut()
            .filter_map(|(_, operand)| match operand {
                Operand::Rows(view) => Some(view),
                Operand::Vector(_) => None,
            });
        let views: Vec<_> = views.collect();
        let width = views.iter().map(|view| view.width).sum();
        let packed = self.scratch(
            Scratch::Operands(branch),
            Rows {
                width,
                ..finish.shape
            },
        );
        let mut start = 0;
        for view in views {
            let (to, width) = (packed.columns(start, view.width), view.width);
            let shape = Rows {
                width,
                ..finish.shape
            };
            self.copy("copy", *view, &Finish::plain(shape, Destination::Rows(to)));
            (*view, start) = (to, start + width);
        }
    }
}

impl Finish {
    pub fn plain(shape: Rows, to: Destination) -> Self {
        Self {
            shape,
            map: vec![Instruction::Raw(0)],
            operands: Vec::new(),
            rope: None,
            to,
        }
    }

    pub fn row_operands(&self) -> usize {
        let is_rows = |(_, operand): &&(Value, Operand)| matches!(operand, Operand::Rows(_));
        self.operands.iter().filter(is_rows).count()
    }

    /// Declares `mapped`, RoPE's constants and `angle`, and `write` or `write_cache`. The kernel
    /// has to include shaders/math.wgsl.
    pub fn declare(&self, io: &mut Bindings, source: &mut Source) {
        source
            .code(self.mapped(io))
            .flag("ROPE", self.rope.is_some());
        source.flag("HALVES", self.rope.is_some_and(|rope| rope.is_halves));
        if let Some(rope) = self.rope {
            source.int("HEAD", rope.head).int("PAIRS", rope.pairs);
            source.code(io.reader("angle", rope.angles));
        }
        match &self.to {
            Destination::Rows(view) => source.flag("CACHE", false).code(io.writer(*view)),
            Destination::Cache(shard) => source.flag("CACHE", true).nest("cache", shard.writer(io)),
        };
    }

    /// The map as a function of a number's place and of the raw results `a` and `b`.
    fn mapped(&self, io: &mut Bindings) -> String {
        let mut code = "fn mapped(row: u32, col: u32, a: f32, b: f32) -> f32 {\n".to_owned();
        for (index, line) in self.map.iter().enumerate() {
            let term = match *line {
                Instruction::Const(number) => format!("{number:?}f"),
                Instruction::Raw(index) => ["a", "b"][index].into(),
                Instruction::Value(value) => self.operand(value, io),
                Instruction::Unary(function, x) => format!("{}(t{x})", function_name(function)),
                Instruction::Binary(function, x, y) => match function {
                    Binary::Add => format!("t{x} + t{y}"),
                    Binary::Sub => format!("t{x} - t{y}"),
                    Binary::Mul => format!("t{x} * t{y}"),
                    Binary::Div => format!("t{x} / t{y}"),
                    Binary::Min => format!("min(t{x}, t{y})"),
                    Binary::Max => format!("max(t{x}, t{y})"),
                },
            };
            code += &format!("    let t{index} = {term};\n");
        }
        code + &format!("    return t{};\n}}", self.map.len() - 1)
    }

    fn operand(&self, value: Value, io: &mut Bindings) -> String {
        let col = |width| match self.shape.width / width {
            1 => "col".into(),
            repeats => format!("col / {repeats}u"),
        };
        let operand = self.operands.iter().find(|(other, _)| *other == value);
        match operand.expect("the map's values are its operands").1 {
            Operand::Rows(view) => io.number(view, "row", &col(view.width)),
            Operand::Vector(vector) => io.parameter(vector, &col(vector.1)),
        }
    }
}

fn function_name(function: Unary) -> &'static str {
    match function {
        Unary::Exp => "exp",
        Unary::Log => "log",
        Unary::Floor => "floor",
        Unary::Tanh => "safe_tanh",
        Unary::Sigmoid => "sigmoid",
        Unary::Softplus => "softplus",
        Unary::Silu => "silu",
        Unary::Gelu => "gelu",
        Unary::GeluErf => "gelu_erf",
    }
}
