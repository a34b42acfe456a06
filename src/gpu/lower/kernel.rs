//! A kernel under construction: its bindings, and the small functions through which templates reach
//! them. Nothing that differs between layers of one shape enters the source, so those layers share
//! a module.

use kiln_ir::{Dim, Symbol, Value};

use crate::blueprint::{BufferId, Contents};
use crate::records::FIRST_RECORD;
use crate::target::Matrices;
use crate::wgsl::WgslSource;

/// Rows of `width` words in a buffer.
#[derive(Clone, Copy)]
pub struct View {
    pub buffer: BufferId,
    pub start: usize,
    pub stride: usize,
    pub width: usize,
}

impl View {
    pub fn dense(buffer: BufferId, width: usize) -> Self {
        Self {
            buffer,
            start: 0,
            stride: width,
            width,
        }
    }

    pub fn columns(self, start: usize, width: usize) -> Self {
        Self {
            start: self.start + start,
            width,
            ..self
        }
    }

    fn address(self, row: &str, col: &str) -> String {
        match self.start {
            0 => format!("{row} * {}u + {col}", self.stride),
            start => format!("{start}u + {row} * {}u + {col}", self.stride),
        }
    }
}

/// A parameter vector, such as a norm's gain, and its width.
#[derive(Clone, Copy, PartialEq)]
pub struct Vector(pub Value, pub usize);

pub struct Binding {
    pub buffer: BufferId,
    pub name: String,
    pub element: &'static str,
    pub is_written: bool,
}

impl Binding {
    pub fn declaration(&self, slot: usize) -> String {
        let Self { name, element, .. } = self;
        let access = if self.is_written {
            "read_write"
        } else {
            "read"
        };
        format!("@group(0) @binding({slot}) var<storage, {access}> {name}: array<{element}>;")
    }
}

/// A kernel's storage bindings. All its parameter vectors share one binding, as do the step's
/// inputs. That leaves enough of core WebGPU's eight for the weights and the activations.
#[derive(Default)]
pub struct Bindings {
    pub buffers: Vec<Binding>,
    pub vectors: Vec<Vector>,
}

impl Bindings {
    pub fn count(&self) -> usize {
        self.buffers.len() + self.vectors.len().min(1)
    }

    fn bind(
        &mut self,
        role: &str,
        buffer: BufferId,
        element: &'static str,
        is_written: bool,
    ) -> String {
        let is_same = |binding: &&Binding| (binding.buffer, binding.element) == (buffer, element);
        if let Some(binding) = self.buffers.iter().find(is_same) {
            return binding.name.clone();
        }
        let name = match buffer {
            BufferId::INPUTS => "inputs".into(),
            _ => format!("{role}{}", self.buffers.len() + 1),
        };
        self.buffers.push(Binding {
            buffer,
            name: name.clone(),
            element,
            is_written,
        });
        name
    }

    /// Binds `buffer` for reading as an array of `element`, and returns the array's name.
    pub fn reads(&mut self, role: &str, buffer: BufferId, element: &'static str) -> String {
        self.bind(role, buffer, element, false)
    }

    pub fn writes(&mut self, role: &str, buffer: BufferId, element: &'static str) -> String {
        self.bind(role, buffer, element, true)
    }

    /// Generates `fn name(at) -> element`.
    pub fn loader(&mut self, name: &str, buffer: BufferId, element: &'static str) -> String {
        let array = self.reads("data", buffer, element);
        format!("fn {name}(at: u32) -> {element} {{ return {array}[at]; }}")
    }

    /// Generates `fn name(at, element)`.
    pub fn storer(&mut self, name: &str, buffer: BufferId, element: &'static str) -> String {
        let array = self.writes("data", buffer, element);
        format!("fn {name}(at: u32, item: {element}) {{ {array}[at] = item; }}")
    }

    /// Generates an expression for one value of `view`.
    pub fn number(&mut self, view: View, row: &str, col: &str) -> String {
        let at = view.address(row, col);
        match view.buffer {
            BufferId::INPUTS => format!("bitcast<f32>({}[{at}])", self.inputs()),
            buffer => format!("{}[{at}]", self.reads("rows", buffer, "f32")),
        }
    }

    /// Generates `fn name(row, col) -> f32`.
    pub fn reader(&mut self, name: &str, view: View) -> String {
        let number = self.number(view, "row", "col");
        format!("fn {name}(row: u32, col: u32) -> f32 {{ return {number}; }}")
    }

    /// Like [`Self::reader`], but the function returns `default` if there is no view.
    pub fn reader_or(&mut self, name: &str, view: Option<View>, default: f32) -> String {
        match view {
            Some(view) => self.reader(name, view),
            None => format!("fn {name}(row: u32, col: u32) -> f32 {{ return {default:?}; }}"),
        }
    }

    /// Generates `fn name(row) -> u32`.
    pub fn index_reader(&mut self, name: &str, view: View) -> String {
        let (array, at) = (
            self.reads("indices", view.buffer, "u32"),
            view.address("row", "0u"),
        );
        format!("fn {name}(row: u32) -> u32 {{ return {array}[{at}]; }}")
    }

    /// Generates `fn expert(row) -> u32`. The choices may come from another backend, and kernels
    /// index by them without bounds checks, so they are clamped to the `count` experts.
    pub fn expert_reader(&mut self, view: View, count: usize) -> String {
        let (raw, last) = (self.index_reader("chosen_expert", view), count - 1);
        format!("{raw}\nfn expert(row: u32) -> u32 {{ return min(chosen_expert(row), {last}u); }}")
    }

    /// Generates `fn write(row, col, f32)`.
    pub fn writer(&mut self, view: View) -> String {
        let (array, at) = (
            self.writes("result", view.buffer, "f32"),
            view.address("row", "col"),
        );
        format!("fn write(row: u32, col: u32, y: f32) {{ {array}[{at}] = y; }}")
    }

    /// Instantiates shaders/quads.wgsl, for a kernel that reads heads of `len` values as if they
    /// were padded to a multiple of `step`.
    pub fn quads(&mut self, view: View, len: usize, step: usize) -> WgslSource {
        let is_aligned = view.buffer != BufferId::INPUTS
            && len.is_multiple_of(step)
            && (view.start | view.stride).is_multiple_of(4);
        let load = match is_aligned {
            true => self.loader("load", view.buffer, "vec4f"),
            false => {
                let number = self.number(View::dense(view.buffer, 1), "at", "0u");
                format!("fn load(at: u32) -> f32 {{ return {number}; }}")
            }
        };
        let mut source = WgslSource::default();
        (source.flag("ALIGNED", is_aligned).int("START", view.start))
            .int("STRIDE", view.stride)
            .int("LEN", len)
            .code(load)
            .include(kiln_shaders::QUADS);
        source
    }

    fn inputs(&mut self) -> String {
        self.reads("inputs", BufferId::INPUTS, "u32")
    }

    /// Declares `sequence(index)`, for records of `stride` words.
    pub fn sequences(&mut self, stride: usize, source: &mut WgslSource) {
        self.inputs();
        source
            .int("FIRST_RECORD", FIRST_RECORD)
            .int("RECORD", stride);
        source.include(kiln_shaders::SEQUENCES);
    }

    /// Returns the index in `params`, an array of `vec4f`, at which `vector` starts.
    fn vector_start(&mut self, vector: Vector) -> usize {
        if !self.vectors.contains(&vector) {
            self.vectors.push(vector);
        }
        let before = self.vectors.iter().take_while(|&&other| other != vector);
        before.map(|vector| vector.padded()).sum::<usize>() / 4
    }

    /// Generates an expression for one value of `vector`.
    pub fn parameter(&mut self, vector: Vector, at: &str) -> String {
        format!(
            "params[{}u + {at} / 4u][{at} % 4u]",
            self.vector_start(vector)
        )
    }

    /// Generates `fn name(at) -> f32`, which repeats `vector`, or returns `default` if there is
    /// none.
    pub fn vector_reader(&mut self, name: &str, vector: Option<Vector>, default: f32) -> String {
        let number = match vector {
            Some(vector) => self.parameter(vector, &format!("at % {}u", vector.1)),
            None => format!("{default:?}"),
        };
        format!("fn {name}(at: u32) -> f32 {{ return {number}; }}")
    }

    /// Generates `fn name(col4) -> vec4f`, which reads four values of `vector` at a time.
    pub fn vector_quads(&mut self, name: &str, vector: Option<Vector>, default: f32) -> String {
        let values = match vector {
            Some(vector) => format!("params[{}u + col4]", self.vector_start(vector)),
            None => format!("vec4f({default:?})"),
        };
        format!("fn {name}(col4: u32) -> vec4f {{ return {values}; }}")
    }
}

impl Vector {
    pub fn padded(self) -> usize {
        self.1.next_multiple_of(Contents::VECTOR_STEP)
    }
}

pub struct KernelBuilder {
    pub name: String,
    pub threads: usize,
    /// Whether its threads exchange values, so that it uses subgroups where the device has them.
    pub uses_subgroups: bool,
    /// The most threads that reduce a value together, if it includes shaders/reduce.wgsl.
    pub reduce_width: Option<usize>,
    /// The WGSL extensions that it enables.
    pub extensions: Vec<&'static str>,
    pub source: WgslSource,
    pub io: Bindings,
}

impl KernelBuilder {
    pub fn new(name: impl Into<String>, threads: usize) -> Self {
        Self {
            name: name.into(),
            threads,
            uses_subgroups: false,
            reduce_width: None,
            extensions: Vec::new(),
            source: WgslSource::default(),
            io: Bindings::default(),
        }
    }

    /// A kernel in which groups of up to `reduce_width` threads use shaders/reduce.wgsl.
    pub fn with_reductions(name: impl Into<String>, threads: usize, reduce_width: usize) -> Self {
        Self {
            uses_subgroups: true,
            reduce_width: Some(reduce_width.min(threads)),
            ..Self::new(name, threads)
        }
    }

    /// Declares `Accumulator`, and the constants that all tiles in workgroup memory share.
    pub fn use_matrices(&mut self, shape: Matrices) {
        self.enable("wgpu_cooperative_matrix");
        self.uses_subgroups = true;
        let size = shape.size;
        (self.source.int("SIZE", size))
            .flag("VECTOR_TILES", shape.loads_vectors)
            .code(format!(
                "alias Accumulator = coop_mat{size}x{size}<f32, C>;"
            ));
    }

    pub fn enable(&mut self, extension: &'static str) {
        self.extensions.push(extension);
    }

    /// Declares `row_count()`.
    pub fn rows(&mut self, count: Dim) {
        self.declare_count("row_count", count);
    }

    /// Declares `fn name() -> u32`, which gives `count` in this step.
    pub fn declare_count(&mut self, name: &str, count: Dim) {
        let symbol = match count.symbol {
            Symbol::Tokens => "tokens",
            Symbol::Outputs => "outputs",
        };
        let count = format!("{}u * step.{symbol}", count.factor);
        (self.source).code(format!("fn {name}() -> u32 {{ return {count}; }}"));
    }
}

/// The factor of a product that cooperative matrices load from a tile.
#[derive(Clone, Copy)]
pub enum Operand {
    Left,
    Right,
}

/// Instantiates shaders/half_tile.wgsl.
pub fn half_tile(matrices: Matrices, operand: Operand, lines: usize, columns: usize) -> WgslSource {
    let role = match operand {
        Operand::Left => "A",
        Operand::Right => "B",
    };
    let (mut source, size) = (WgslSource::default(), matrices.size);
    (source.int("LINES", lines).int("COLUMNS", columns))
        .code(format!(
            "alias Operand = coop_mat{size}x{size}<f16, {role}>;"
        ))
        .include(kiln_shaders::HALF_TILE);
    source
}

/// Instantiates shaders/sum_tile.wgsl.
pub fn sum_tile(lines: usize, columns: usize) -> WgslSource {
    let mut source = WgslSource::default();
    (source.int("LINES", lines).int("COLUMNS", columns)).include(kiln_shaders::SUM_TILE);
    source
}
