//! Applies an epilogue to a tile of results: first the elementwise map, one instruction at a time
//! over the whole tile, then RoPE, then the store to a buffer or a KV cache.
//!
//! The map runs on a small interpreter, whose *registers* are arrays of the size of a tile.

use kiln_backend::CacheType;
use kiln_ir::{Binary, Instruction, PAGE, Pairs, Rotation, Unary, Value};

use super::{KernelLoader, StepContext};
use crate::cache::CacheLayout;
use crate::int16_cache::Int16Head;
use crate::simd::{Floats, MAX_LANES, Simd, math};

/// The first registers hold the node's raw results, `$0` and `$1`.
const RAW_REGISTERS: usize = 2;

/// Some columns of some rows of a result. A register holds one element for each, row by row.
pub struct OutputTile<'a> {
    pub rows: TileRows<'a>,
    pub first_col: usize,
    pub cols: usize,
    /// The distance between the rows of a register, which is a multiple of [`MAX_LANES`].
    pub stride: usize,
}

#[derive(Clone, Copy)]
pub enum TileRows<'a> {
    Contiguous { first: usize, count: usize },
    Indexed(&'a [u32]),
}

impl OutputTile<'_> {
    /// The number of elements in a register.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.stride
            * match self.rows {
                TileRows::Contiguous { count, .. } => count,
                TileRows::Indexed(rows) => rows.len(),
            }
    }

    /// Yields the index of each row of the result, with its part of `register`, padding included.
    #[inline(always)]
    pub fn rows_of<'r>(
        &self,
        register: &'r mut [f32],
    ) -> impl Iterator<Item = (usize, &'r mut [f32])> {
        let parts = register[..self.len()].chunks_exact_mut(self.stride);
        parts.enumerate().map(|(index, part)| match self.rows {
            TileRows::Contiguous { first, .. } => (first + index, part),
            TileRows::Indexed(rows) => (rows[index] as usize, part),
        })
    }
}

pub struct TileEpilogue {
    instructions: Vec<Instruction>,
    rope: Option<Rotation>,
    cache: Option<CacheLayout>,
    result: Value,
}

impl TileEpilogue {
    pub fn new(loader: &KernelLoader, epilogue: &kiln_ir::Epilogue, result: Value) -> Self {
        Self {
            instructions: epilogue
                .map
                .as_ref()
                .map_or(vec![Instruction::Raw(0)], |map| map.flatten()),
            rope: epilogue.rope,
            cache: (epilogue.store).map(|cache| loader.model.state.layout(loader.graph, cache)),
            result,
        }
    }

    /// The number of consecutive registers that `finish` needs.
    pub fn registers(&self) -> usize {
        RAW_REGISTERS + self.instructions.len()
    }

    /// A tile's columns have to start and end on multiples of this.
    pub fn granularity(&self) -> usize {
        let head = self.rope.map_or(1, |rope| rope.head);
        let is_whole =
            |cols: &usize| cols.is_multiple_of(self.cache.map_or(1, |it| it.granularity()));
        (head..).step_by(head).find(is_whole).expect("a multiple")
    }

    fn register_of(&self, line: usize) -> usize {
        match self.instructions[line] {
            Instruction::Raw(index) => index,
            _ => RAW_REGISTERS + line,
        }
    }

    /// # Safety
    /// No other thread may be finishing a tile that overlaps this one.
    pub unsafe fn finish<S: Simd>(
        &self,
        s: S,
        cx: &StepContext,
        tile: &OutputTile,
        registers: &mut [f32],
    ) {
        s.vectorize(
            #[inline(always)]
            || {
                self.map(s, cx, tile, registers);
                let elements =
                    &mut registers[self.register_of(self.instructions.len() - 1) * tile.len()..];
                for (row, elements) in tile.rows_of(elements) {
                    if let Some(by) = &self.rope {
                        rotate(
                            &mut elements[..tile.cols],
                            by,
                            cx.values.row(by.angles, row),
                        );
                    }
                    // SAFETY: the tile is the caller's alone.
                    unsafe { self.store(s, cx, tile, row, elements) };
                }
            },
        );
    }

    #[inline(always)]
    fn map<S: Simd>(&self, s: S, cx: &StepContext, tile: &OutputTile, registers: &mut [f32]) {
        let len = tile.len();
        for (line, &instruction) in self.instructions.iter().enumerate() {
            let (earlier, out) = registers.split_at_mut((RAW_REGISTERS + line) * len);
            let out = &mut out[..len];
            let argument = |line| &earlier[self.register_of(line) * len..][..len];
            match instruction {
                Instruction::Raw(_) => {}
                Instruction::Const(number) => out.fill(number),
                Instruction::Unary(function, x) => unary(s, function, argument(x), out),
                Instruction::Binary(function, a, b) => {
                    binary(function, argument(a), argument(b), out)
                }
                Instruction::Value(value) => {
                    let repeats = cx.values.width(self.result) / cx.values.width(value);
                    for (row, out) in tile.rows_of(out) {
                        let (elements, out) = (cx.values.row(value, row), &mut out[..tile.cols]);
                        broadcast(s, elements, repeats, tile.first_col, out);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(
        &self,
        s: S,
        cx: &StepContext,
        tile: &OutputTile,
        row: usize,
        elements: &mut [f32],
    ) {
        let Some(cache) = &self.cache else {
            let start = row * cx.values.width(self.result) + tile.first_col;
            let result = cx.values.result(self.result);
            // SAFETY: the caller has the tile to itself.
            return copy(s, &elements[..tile.cols], unsafe {
                result.part(start, tile.cols)
            });
        };
        let (sequence, position) = cx.token(row);
        if !(position + 1).is_multiple_of(cache.stride) {
            return;
        }
        let pages = &cx.state.groups[cache.group];
        let page = cx.step.page_table(sequence, cache.group)[position / PAGE] as usize;
        if cache.ty != CacheType::F16 {
            let place = (pages.shared(page, cache.offset), position % PAGE);
            // SAFETY: the caller has the tile to itself, and no two tokens share a place in a page.
            return unsafe { cache.store_quantized(place, tile.first_col, &elements[..tile.cols]) };
        }
        const F16_MAX: f32 = half::f16::MAX.to_f32_const();
        let is_int16 = const { S::HAS_INT16_DOT } && cache.int16_scales.is_some();
        // The conversion is in place, since the f16 take less room than the f32 that they replace.
        for at in (0..tile.stride).step_by(S::LANES) {
            let x = s
                .splat(F16_MAX)
                .min(s.splat(-F16_MAX).max(s.load(&elements[at..])));
            if is_int16 {
                let mut halves = [0; 2 * MAX_LANES];
                x.store_f16(&mut halves);
                s.load_f16(&halves).store(&mut elements[at..]);
            } else {
                x.store_f16(&mut bytemuck::cast_slice_mut(elements)[2 * at..]);
            }
        }
        if is_int16 {
            let (page, heads) = (pages.shared(page, 0), tile.first_col / cache.dim..);
            for (head, numbers) in heads.zip(elements[..tile.cols].chunks_exact(cache.dim)) {
                // SAFETY: as above.
                unsafe { Int16Head::new(cache, &page, head).store(position % PAGE, numbers) };
            }
            return;
        }
        let halves = &bytemuck::cast_slice(elements)[..tile.cols];
        let place = (
            pages.shared(page, cache.offset),
            position % PAGE / cache.stride,
        );
        // SAFETY: as above.
        unsafe { cache.store_f16(place, tile.first_col, halves) };
    }
}

/// Rows of a tile are short, so a call to `memcpy` would cost more than the copy.
#[inline(always)]
fn copy<S: Simd>(s: S, from: &[f32], to: &mut [f32]) {
    if to.len() > 8 * MAX_LANES || !to.len().is_multiple_of(S::LANES) {
        return to.copy_from_slice(from);
    }
    for (from, to) in from
        .chunks_exact(S::LANES)
        .zip(to.chunks_exact_mut(S::LANES))
    {
        s.load(from).store(to);
    }
}

/// Fills `out` with the columns from `col` on of a row in which each of `elements` appears
/// `repeats` times.
#[inline(always)]
fn broadcast<S: Simd>(s: S, elements: &[f32], repeats: usize, mut col: usize, mut out: &mut [f32]) {
    if repeats == 1 {
        return copy(s, &elements[col..][..out.len()], out);
    }
    while !out.is_empty() {
        let run;
        (run, out) = out.split_at_mut(out.len().min(repeats - col % repeats));
        run.fill(elements[col / repeats]);
        col += run.len();
    }
}

#[inline(always)]
fn unary<S: Simd>(s: S, function: Unary, x: &[f32], out: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $y:expr) => {
            for (x, out) in x.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                let $x = s.load(x);
                $y.store(out);
            }
        };
    }
    match function {
        Unary::Exp => each!(x => math::exp(s, x)),
        Unary::Tanh => each!(x => math::tanh(s, x)),
        Unary::Sigmoid => each!(x => math::times_sigmoid(s, s.splat(1.0), x)),
        Unary::Silu => each!(x => math::times_sigmoid(s, x, x)),
        Unary::Gelu => each!(x => math::gelu(s, x)),
        Unary::GeluErf => each!(x => math::gelu_erf(s, x)),
        Unary::Softplus => each!(x => math::softplus(s, x)),
        Unary::Sqrt => (out.iter_mut().zip(x)).for_each(|(out, x)| *out = x.sqrt()),
        // These stay scalar, since models apply them to only a few elements of a token.
        Unary::Log | Unary::Floor => {
            out.iter_mut()
                .zip(x)
                .for_each(|(out, &x)| *out = function.eval(x));
        }
    }
}

#[inline(always)]
fn binary(function: Binary, a: &[f32], b: &[f32], out: &mut [f32]) {
    // With the function a constant in each loop, the compiler vectorises it.
    macro_rules! each {
        ($($function:ident)*) => {
            match function {$(
                Binary::$function => for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                    *out = Binary::$function.eval(a, b);
                }
            )*}
        };
    }
    each!(Add Sub Mul Div Min Max)
}

#[inline(always)]
fn rotate(heads: &mut [f32], by: &Rotation, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let rotate_pair = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    };
    for head in heads.chunks_exact_mut(by.head) {
        let angles = cosines.iter().zip(sines);
        match by.pairs {
            Pairs::Adjacent => {
                for ([a, b], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    rotate_pair(a, b, angle);
                }
            }
            Pairs::Halves => {
                let (first, second) = head.split_at_mut(cosines.len());
                for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                    rotate_pair(a, b, angle);
                }
            }
        }
    }
}
