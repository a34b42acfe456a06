//! Epilogues: the elementwise map, the RoPE and the store that end a kernel.
//!
//! A kernel always fuses the map. It cannot fuse the RoPE and the store if values that belong
//! together are in different threads, or if the KV cache is quantised or has several shards. It
//! then writes to a scratch buffer, and a separate kernel does the deferred steps.

use kiln_ir::{Binary, Epilogue, Expr, Instruction, Pairs, Rotation, Rows, Unary, Value};

use super::Lowering;
use super::buffers::ScratchKind;
use super::cache::CacheShard;
use super::kernel::{Bindings, Vector, View};
use crate::wgsl::WgslSource;

/// The part of an epilogue that one kernel applies to its raw results.
#[derive(Clone)]
pub struct KernelEpilogue {
    pub shape: Rows,
    map: Vec<Instruction>,
    operands: Vec<(Value, MapOperand)>,
    pub rope: Option<FusedRope>,
    pub to: Destination,
}

#[derive(Clone, Copy)]
enum MapOperand {
    Rows(View),
    Vector(Vector),
}

#[derive(Clone, Copy)]
pub struct FusedRope {
    angles: View,
    pub head: usize,
    pub pairs: usize,
    pub is_neox: bool,
}

#[derive(Clone)]
pub enum Destination {
    Rows(View),
    Cache(CacheShard),
}

/// What a kernel can support of an epilogue.
pub struct EpilogueSupport {
    pub branch: usize,
    /// The number of bindings that the kernel needs besides those of the map's row operands.
    pub bindings: usize,
    /// Whether the kernel can also apply RoPE and write to a KV cache.
    pub can_fuse_store: bool,
}

/// The steps of an epilogue that a kernel could not fuse, for [`Lowering::store_deferred`].
#[must_use]
pub struct DeferredStore {
    pub from: View,
    pub rope: Option<Rotation>,
    pub result: Value,
}

impl Lowering<'_> {
    pub(super) fn rotation(&mut self, by: Rotation) -> FusedRope {
        let angles = self.view(by.angles);
        FusedRope {
            angles,
            head: by.head,
            pairs: angles.width / 2,
            is_neox: by.pairs == Pairs::Halves,
        }
    }

    /// Returns where `result` goes: to one buffer, or to each shard of a KV cache.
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

    /// Divides an epilogue into the part that the kernel fuses and the part that is deferred.
    pub(super) fn lower_epilogue(
        &mut self,
        steps: &Epilogue,
        result: Value,
        support: EpilogueSupport,
    ) -> (KernelEpilogue, Option<DeferredStore>) {
        let shape = self.shape(result);
        let mut destinations = self.destinations(result);
        let is_plain = steps.rope.is_none() && steps.store.is_none();
        let is_simple = match &destinations[..] {
            [Destination::Rows(_)] => true,
            [Destination::Cache(cache)] => !cache.is_quantized(),
            _ => false,
        };
        let (mut epilogue, rest) = if is_plain || (support.can_fuse_store && is_simple) {
            let mut epilogue = KernelEpilogue::plain(shape, destinations.remove(0));
            epilogue.rope = steps.rope.map(|by| self.rotation(by));
            (epilogue, None)
        } else {
            let from = self.scratch(ScratchKind::Deferred(support.branch), shape);
            let rest = DeferredStore {
                from,
                rope: steps.rope,
                result,
            };
            (
                KernelEpilogue::plain(shape, Destination::Rows(from)),
                Some(rest),
            )
        };
        if let Some(expr) = &steps.map {
            self.set_map(&mut epilogue, expr);
            if support.bindings + epilogue.row_operands() > self.target.storage_buffers {
                self.pack_operands(&mut epilogue, support.branch);
            }
        }
        (epilogue, rest)
    }

    pub(super) fn set_map(&mut self, epilogue: &mut KernelEpilogue, expr: &Expr) {
        let operand = |value: Value| match self.graph[value].rows() {
            Some(_) => (value, MapOperand::Rows(self.view(value))),
            None => (value, MapOperand::Vector(self.vector(value))),
        };
        epilogue.operands = expr.values().into_iter().map(operand).collect();
        epilogue.map = expr.flatten();
    }

    /// Copies the rows that a map reads into one buffer, for a device with too few bindings.
    fn pack_operands(&mut self, epilogue: &mut KernelEpilogue, branch: usize) {
        let views = epilogue
            .operands
            .iter_mut()
            .filter_map(|(_, operand)| match operand {
                MapOperand::Rows(view) => Some(view),
                MapOperand::Vector(_) => None,
            });
        let views: Vec<_> = views.collect();
        let width = views.iter().map(|view| view.width).sum();
        let packed = self.scratch(
            ScratchKind::Operands(branch),
            Rows {
                width,
                ..epilogue.shape
            },
        );
        let mut start = 0;
        for view in views {
            let (to, width) = (packed.columns(start, view.width), view.width);
            let shape = Rows {
                width,
                ..epilogue.shape
            };
            self.copy(
                "copy",
                *view,
                &KernelEpilogue::plain(shape, Destination::Rows(to)),
            );
            (*view, start) = (to, start + width);
        }
    }
}

impl KernelEpilogue {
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
        let is_rows = |(_, operand): &&(Value, MapOperand)| matches!(operand, MapOperand::Rows(_));
        self.operands.iter().filter(is_rows).count()
    }

    /// Declares `mapped`, RoPE's constants and `angle`, and `write` or `write_cache`. The kernel
    /// has to include shaders/math.wgsl.
    pub fn declare(&self, io: &mut Bindings, source: &mut WgslSource) {
        source
            .code(self.mapped(io))
            .flag("ROPE", self.rope.is_some());
        source.flag("ROPE_NEOX", self.rope.is_some_and(|rope| rope.is_neox));
        if let Some(rope) = self.rope {
            source
                .int("HEAD_DIM", rope.head)
                .int("ROPE_PAIRS", rope.pairs);
            source.code(io.reader("angle", rope.angles));
        }
        match &self.to {
            Destination::Rows(view) => source.flag("CACHE", false).code(io.writer(*view)),
            Destination::Cache(shard) => source.flag("CACHE", true).nest("cache", shard.writer(io)),
        };
    }

    /// Generates the map as a function of a value's row and column, and of the raw results `a` and
    /// `b`.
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
            MapOperand::Rows(view) => io.number(view, "row", &col(view.width)),
            MapOperand::Vector(vector) => io.parameter(vector, &col(vector.1)),
        }
    }
}

fn function_name(function: Unary) -> &'static str {
    match function {
        Unary::Exp => "exp",
        Unary::Log => "log",
        Unary::Floor => "floor",
        Unary::Sqrt => "sqrt",
        Unary::Tanh => "safe_tanh",
        Unary::Sigmoid => "sigmoid",
        Unary::Softplus => "softplus",
        Unary::Silu => "silu",
        Unary::Gelu => "gelu",
        Unary::GeluErf => "gelu_erf",
    }
}
