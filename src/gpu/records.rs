//! Everything that the host tells the device about a step, in one buffer of words:
//!
//! ```text
//! header       the `Step` of shaders/entry.wgsl
//! records      record i has sequence i, and the mark and each input of row i
//! page tables
//! ```
//!
//! With rows interleaved, every input has an offset that is known when kernels are generated, and
//! yet a step of any size is one contiguous copy and one binding.

use kiln_backend::{Capacity, CheckedStep, HostInput, Weights};
use kiln_ir::{Graph, PAGE, Value};

use super::blueprint::StepExtent;

pub const FIRST_RECORD: usize = 8;
/// The bytes that kernels see as a uniform.
pub const UNIFORM_BYTES: u64 = 4 * FIRST_RECORD as u64;
/// The indices of the two header words that change between the submissions of one step.
pub const FIRST_GROUP: usize = 4;
pub const SERIAL: usize = 6;
/// The words of `Sequence` in shaders/sequences.wgsl.
const SEQUENCE: usize = 5;
/// The words before a record's places. After the sequence comes the slot of its row's mark, plus 1.
const FIXED: usize = SEQUENCE + 1;

#[derive(Clone)]
pub struct RecordLayout {
    /// The words in a record.
    pub stride: usize,
    /// Each input, and where it starts in a record.
    inputs: Vec<(Value, usize)>,
}

impl RecordLayout {
    pub fn new(graph: &Graph) -> Self {
        let mut stride = FIXED + graph.cache_groups().len();
        let mut inputs = Vec::new();
        for node in graph.nodes() {
            if node.op.is_input() {
                inputs.push((node.results[0], stride));
                stride += graph[node.results[0]].width();
            }
        }
        Self { stride, inputs }
    }

    /// Returns the index of the word at which the first row of `value` starts, if that is an input.
    pub fn start(&self, value: Value) -> Option<usize> {
        let input = self.inputs.iter().find(|(input, _)| *input == value);
        input.map(|(_, field)| FIRST_RECORD + field)
    }

    /// Returns the index of the word that holds the first token's place among the pages of a cache
    /// group.
    pub fn place(group: usize) -> usize {
        FIRST_RECORD + FIXED + group
    }

    /// The most words that the header and the page tables take.
    pub fn other_words(capacity: &Capacity) -> usize {
        FIRST_RECORD + capacity.sequences * capacity.pages.len() * capacity.context.div_ceil(PAGE)
    }
}

pub struct RecordWriter {
    layout: RecordLayout,
    capacity: Capacity,
    inputs: Vec<(HostInput, kiln_ir::Rows)>,
    rows: Vec<u32>,
    words: Vec<u32>,
}

impl RecordWriter {
    pub fn new(graph: &Graph, weights: &Weights, capacity: Capacity) -> Self {
        let typed = |input: HostInput| {
            let ty = graph[input.value].rows().expect("an input has rows");
            (input, ty)
        };
        let inputs = HostInput::all(graph, weights, capacity.context);
        Self {
            layout: RecordLayout::new(graph),
            inputs: inputs.into_iter().map(typed).collect(),
            capacity,
            rows: Vec::new(),
            words: Vec::new(),
        }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// How many words [`Self::write`] gives.
    pub fn words_for(&self, extent: &StepExtent) -> usize {
        let pages = extent.sequences.iter().map(|s| s.end().div_ceil(PAGE));
        let records = extent.bounds.tokens.max(extent.bounds.outputs);
        FIRST_RECORD
            + records * self.layout.stride
            + self.capacity.pages.len() * pages.sum::<usize>()
    }

    pub fn words(&mut self) -> &mut [u32] {
        &mut self.words
    }

    /// Makes the words for a step.
    pub fn write(&mut self, step: &CheckedStep, extent: &StepExtent) {
        let (bounds, stride, words) = (step.bounds(), self.layout.stride, &mut self.words);
        let header = [
            bounds.tokens,
            bounds.outputs,
            step.sequences.len(),
            extent.splits,
            0,
            extent.top_k,
        ];
        words.clear();
        words.extend(header.map(|number| number as u32));
        words.resize(FIRST_RECORD + bounds.tokens.max(bounds.outputs) * stride, 0);

        for (index, sequence) in step.sequences.iter().enumerate() {
            let rows = &sequence.rows;
            let fields = [
                rows.start,
                rows.len(),
                sequence.position,
                sequence.slot,
                words.len(),
            ];
            words[FIRST_RECORD + index * stride..][..SEQUENCE]
                .copy_from_slice(&fields.map(|field| field as u32));
            for group in 0..self.capacity.pages.len() {
                let table = step.page_table(sequence, group);
                words.extend(table);
                for (row, position) in sequence.tokens() {
                    let place = table[position / PAGE] as usize * PAGE + position % PAGE;
                    words[RecordLayout::place(group) + row * stride] = place as u32;
                }
            }
        }

        for mark in &step.marks {
            words[FIRST_RECORD + mark.row * stride + SEQUENCE] = mark.slot as u32 + 1;
        }

        for ((input, ty), (_, field)) in self.inputs.iter().zip(&self.layout.inputs) {
            self.rows.resize(ty.elements(bounds), 0);
            input.fill(step, &mut self.rows);
            for (index, row) in self.rows.chunks_exact(ty.width).enumerate() {
                words[FIRST_RECORD + index * stride + field..][..ty.width].copy_from_slice(row);
            }
        }
    }
}
