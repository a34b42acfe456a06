//! Matrix products for many tokens: up to three dispatches, which prepare the input, multiply, and
//! join the parts of a split.

use kiln_formats::quant::BLOCK;
use kiln_ir::{Dim, MatMul, Stack};

use super::Lowering;
use super::buffers::Scratch;
use super::bundle::{Bundle, Hook, Reading};
use super::epilogue::{Destination, Finish};
use super::kernel::{Kernel, View};
use super::rows::moments;
use crate::blueprint::{BufferId, Launch};
use crate::schedule::{Arithmetic, Gemm, MOST_THREADS, THREADS};
use crate::target::Matrices;
use crate::wgsl::Source;

const DECODE_PAIR: Hook = Hook {
    name: "decode_pair",
    parameters: "across: u32, matrix: u32, block: u32, four: u32",
    returns: "array<Decoded, 2>",
};

/// How a GEMM wants its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Floats,
    Halves,
    Bytes,
}

/// When several workgroups share the blocks of a tile.
#[derive(Clone, Copy)]
struct Split {
    fill: usize,
    most: usize,
}

/// The grid of a GEMM.
#[derive(Clone, Copy)]
struct Tiling {
    count: Dim,
    /// With no more rows than this, a GEMV runs instead.
    beyond: usize,
    tile_tokens: usize,
    units: usize,
    matrices: usize,
    /// How many there are, if rows are grouped by them.
    experts: Option<usize>,
}

impl Split {
    /// A part costs as much as a few blocks to write and to read again.
    const FEWEST_BLOCKS: usize = 8;
    const MOST: usize = 8;

    /// `splits` in shaders/tiles.wgsl is the same.
    fn count(split: Option<Self>, tiles: usize) -> usize {
        split.map_or(1, |split| (split.fill / tiles.max(1)).clamp(1, split.most))
    }
}

impl Tiling {
    fn tiles(&self, rows: usize) -> usize {
        self.units
            * match self.experts {
                _ if rows <= self.beyond => 0,
                // Only the device knows the jobs. At worst each expert ends in a short one.
                Some(experts) => rows / self.tile_tokens + experts,
                None => rows.div_ceil(self.tile_tokens) * self.matrices,
            }
    }
}

impl Form {
    fn of(arithmetic: Arithmetic) -> Self {
        match arithmetic {
            Arithmetic::F32 => Self::Floats,
            Arithmetic::F16 | Arithmetic::Matrices(_) => Self::Halves,
            Arithmetic::Int8 => Self::Bytes,
        }
    }

    /// The type of a staged input's items, and the words in a head of `blocks`.
    fn staged(self, blocks: usize) -> (&'static str, usize) {
        match self {
            // One vector for the exponent.
            Self::Halves => ("vec4h", BLOCK / 2 * blocks + 4),
            Self::Bytes => ("vec4u", 12 * blocks),
            Self::Floats => unreachable!("floats are not staged"),
        }
    }

    /// What the templates that write or read this form go by.
    fn declare(self, kernel: &mut Kernel, blocks: usize) {
        kernel.source.flag("HALF", self == Self::Halves);
        if self == Self::Halves {
            kernel.enable("f16");
            kernel.source.int("ROW_FOURS", self.staged(blocks).1 / 2);
        }
    }
}

impl Lowering<'_> {
    /// For steps in which the result has more rows than `beyond`.
    pub(super) fn gemm(&mut self, bundle: Bundle, beyond: usize) {
        let grouped = match bundle.op.stack {
            Stack::Experts(experts) => Some(self.group_by_expert(experts, beyond)),
            Stack::Single | Stack::Heads => None,
        };
        let (name, product) = (bundle.name("gemm"), bundle.product());
        let candidates = Gemm::candidates(self.target, product);
        self.scheduled(&name, candidates, |this, schedule| {
            let form = Form::of(schedule.arithmetic);
            let x = this.prepared(bundle, form, beyond);
            let mut kernel = Kernel::new(&name, schedule.threads());
            let reading = Reading {
                weight: None,
                piece: kiln_shaders::GEMM_PIECE,
                hook: DECODE_PAIR,
                is_bytes: form == Form::Bytes,
            };
            let tiling = Tiling {
                count: bundle.count(),
                beyond,
                tile_tokens: schedule.tile_tokens(),
                units: this.declare_tiles(&mut kernel, bundle, schedule, Some(reading)),
                matrices: bundle.matrices().len(),
                experts: grouped.map(|_| bundle.stack()),
            };
            if let Some(grouped) = grouped {
                (kernel.source).code(kernel.io.loader("grouped", grouped, "u32"));
            }
            declare_multiplication(&mut kernel, bundle, x, schedule);

            let split = this.split(&kernel, bundle, tiling, schedule);
            declare_split(split.map(|(split, _)| split), &mut kernel.source);
            if let Some((_, parts)) = split {
                (kernel.source).code(kernel.io.storer("store_part", parts, "vec4f"));
            }
            let cost = bundle.cost();
            this.dispatch(kernel, move |step| {
                let rows = tiling.count.at(step.bounds);
                let tiles = tiling.tiles(rows);
                cost.launch(tiles * Split::count(split.map(|s| s.0), tiles), rows)
            });
            if let Some((split, parts)) = split {
                this.join(bundle, schedule, tiling, split, parts);
            }
        });
    }

    fn declare_tiles(
        &mut self,
        kernel: &mut Kernel,
        bundle: Bundle,
        schedule: Gemm,
        reading: Option<Reading>,
    ) -> usize {
        let heads = self.graph[bundle.op.x].width() / bundle.cols();
        (kernel.source.int("ACROSS", schedule.across))
            .int("TOKENS", schedule.tokens)
            .int("HEADS", heads)
            .include(kiln_shaders::TILES);
        let unit_quads = 2 * schedule.across / bundle.sides();
        self.declare(kernel, bundle, unit_quads, reading)
    }

    /// Where it can happen: a step may have too few tiles, and the kernel has a binding to spare.
    fn split(
        &mut self,
        kernel: &Kernel,
        bundle: Bundle,
        tiling: Tiling,
        schedule: Gemm,
    ) -> Option<(Split, BufferId)> {
        let split = Split {
            fill: self.target.class.tiles_to_fill(),
            most: (bundle.product().blocks / Split::FEWEST_BLOCKS).clamp(1, Split::MOST),
        };
        let bytes = split.fill * schedule.tile_rows() * schedule.tile_tokens() * size_of::<f32>();
        let can_split = tiling.experts.is_none()
            && Split::count(Some(split), tiling.tiles(tiling.beyond + 1)) > 1
            && kernel.io.count() < self.target.storage_buffers
            && bytes <= self.target.binding_bytes;
        can_split.then(|| (split, self.buffers.at_least(Scratch::Parts, bytes)))
    }

    fn join(
        &mut self,
        bundle: Bundle,
        schedule: Gemm,
        tiling: Tiling,
        split: Split,
        parts: BufferId,
    ) {
        let mut kernel = Kernel::new(bundle.name("join"), schedule.threads());
        self.declare_tiles(&mut kernel, bundle, schedule, None);
        declare_split(Some(split), &mut kernel.source);
        (kernel.source)
            .code(kernel.io.loader("load_part", parts, "vec4f"))
            .include(kiln_shaders::GEMM_JOIN);
        self.dispatch(kernel, move |step| {
            let tiles = tiling.tiles(tiling.count.at(step.bounds));
            match Split::count(Some(split), tiles) {
                1 => Launch::default(),
                _ => Launch::light(tiles * schedule.tokens),
            }
        });
    }

    /// The input, after its norm and in `form`. Every tile would repeat that work, so it is a
    /// dispatch of its own, which the bundles of a product share.
    fn prepared(&mut self, bundle: Bundle, form: Form, beyond: usize) -> View {
        let MatMul { x, norm, .. } = bundle.op;
        let (raw, mut shape, count) = (self.view(*x), self.shape(*x), bundle.count());
        let (heads, blocks) = (shape.width / bundle.cols(), bundle.product().blocks);
        if form != Form::Floats {
            shape.width = heads * form.staged(blocks).1;
        } else if norm.is_none() {
            return raw;
        }
        let prepared = self.scratch(Scratch::Prepared, shape);
        let need = Some((self.node, self.candidate, form));
        if std::mem::replace(&mut self.prepared, need) == need {
            return prepared;
        }
        let is_needed = move |step: &super::Extent| count.at(step.bounds) > beyond;
        if let (Form::Floats, Some(by)) = (form, norm) {
            let finish = Finish::plain(shape, Destination::Rows(prepared));
            let (kernel, grid) = self.normalize(raw, by, &finish);
            self.dispatch(kernel, move |step| match is_needed(step) {
                true => grid(step),
                false => Launch::default(),
            });
            return prepared;
        }

        let (name, items) = match form {
            Form::Bytes => ("int8", blocks),
            _ => ("f16", 2 * blocks),
        };
        let threads = items.next_power_of_two().clamp(THREADS, MOST_THREADS);
        let mut kernel = Kernel::with_teams(format!("stage-{name}-{}", bundle.cols()), threads);
        kernel.rows(shape.count);
        form.declare(&mut kernel, blocks);
        if let Some(by) = norm {
            let [gain, bias] = [by.gain, by.bias].map(|vector| vector.map(|v| self.vector(v)));
            (kernel
                .source
                .code(kernel.io.vector_quads("gain", gain, 1.0)))
            .code(kernel.io.vector_quads("bias", bias, 0.0));
            moments(by, bundle.cols(), threads, &mut kernel.source);
        }
        if form == Form::Bytes {
            kernel.source.include(kiln_shaders::BYTES);
        }
        (kernel.source.flag("NORM", norm.is_some()))
            .flag("BYTES", form == Form::Bytes)
            .int("HEADS", heads)
            .int("BLOCKS", blocks)
            .nest("x", kernel.io.quads(raw, bundle.cols(), BLOCK))
            .code((kernel.io).storer("store", prepared.buffer, form.staged(blocks).0))
            .include(kiln_shaders::STAGE);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(is_needed(step)) * shape.count.at(step.bounds) * heads)
        });
        prepared
    }
}

fn declare_split(split: Option<Split>, source: &mut Source) {
    source.flag("SPLIT", split.is_some());
    if let Some(split) = split {
        source
            .int("FILL", split.fill)
            .int("MOST_SPLITS", split.most);
    }
}

fn declare_multiplication(kernel: &mut Kernel, bundle: Bundle, x: View, schedule: Gemm) {
    let (form, blocks) = (Form::of(schedule.arithmetic), bundle.product().blocks);
    form.declare(kernel, blocks);
    let (source, io) = (&mut kernel.source, &mut kernel.io);
    match form {
        Form::Floats => source.nest("x", io.quads(x, bundle.cols(), BLOCK)),
        _ => source.code(io.loader("staged", x.buffer, form.staged(blocks).0)),
    };
    let token_items = if form == Form::Bytes { 3 } else { 8 };
    let copies = (token_items * schedule.tile_tokens()).div_ceil(schedule.threads());
    source.int("COPIES", copies);
    match schedule.arithmetic {
        Arithmetic::F32 | Arithmetic::F16 => _ = source.include(kiln_shaders::GEMM),
        Arithmetic::Int8 => {
            (source.int("RUNS", BLOCK / bundle.run()))
                .int("RUN_FOURS", bundle.run() / 4)
                .include(kiln_shaders::GEMM_BYTES);
        }
        Arithmetic::Matrices(shape) => declare_matrices(kernel, schedule, shape),
    }
}

fn declare_matrices(kernel: &mut Kernel, schedule: Gemm, shape: Matrices) {
    let ([row_workers, token_workers], size) = (schedule.workers(shape), shape.size);
    kernel.enable("wgpu_cooperative_matrix");
    kernel.has_teams = true;
    for (name, role) in [("Left", "f16, A"), ("Right", "f16, B"), ("Sum", "f32, C")] {
        (kernel.source).code(format!("alias {name} = coop_mat{size}x{size}<{role}>;"));
    }
    (kernel.source.int("SIZE", size))
        .int("ROW_WORKERS", row_workers)
        .int("TOKEN_WORKERS", token_workers)
        .int("ROW_FRAGMENTS", schedule.tile_rows() / size / row_workers)
        .int(
            "TOKEN_FRAGMENTS",
            schedule.tile_tokens() / size / token_workers,
        )
        .include(kiln_shaders::GEMM_MATRICES);
}
