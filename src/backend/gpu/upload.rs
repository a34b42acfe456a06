//! Fills buffers with a model's weights, in bounded pieces: running out of staging memory loses
//! the device, and the host should never hold a second copy of the model.

use kiln_ir::{Graph, Op, Value};

use super::blueprint::Contents;
use super::device::Device;
use super::matrix::{Matrix, Shard};
use super::parallel;
use crate::backend::Weights;
use crate::error::Result;

/// One piece is being copied while the next is repacked.
const PIECE_BYTES: usize = 32 << 20;
/// What a thread repacks at a time: enough to be worth starting it.
const TASK_BYTES: usize = 256 << 10;

pub struct Uploader<'a> {
    device: &'a Device,
    graph: &'a Graph,
    weights: &'a Weights,
    piece: Vec<u8>,
    /// The bytes written since the last submission.
    staged: usize,
}

impl<'a> Uploader<'a> {
    pub fn new(device: &'a Device, graph: &'a Graph, weights: &'a Weights) -> Self {
        Self {
            device,
            graph,
            weights,
            piece: Vec::new(),
            staged: 0,
        }
    }

    pub fn fill(&mut self, buffer: &wgpu::Buffer, contents: &Contents) -> Result<()> {
        match contents {
            Contents::Activations | Contents::State => Ok(()),
            Contents::Vectors(values) => self.vectors(buffer, values),
            Contents::Weights(matrix, shard) => self.strips(buffer, matrix, shard),
        }
    }

    pub fn finish(self) -> Result<()> {
        self.device.queue.submit([]);
        self.device.wait()
    }

    fn vectors(&mut self, buffer: &wgpu::Buffer, values: &[Value]) -> Result<()> {
        self.piece.clear();
        for &value in values {
            let Op::Param(param) = self.graph.op_of(value) else {
                unreachable!("only a parameter is a vector")
            };
            let mut numbers = self.weights.vector(param);
            numbers.resize(param.width.next_multiple_of(Contents::VECTOR_STEP), 0.0);
            self.piece.extend(bytemuck::cast_slice::<f32, u8>(&numbers));
        }
        self.send(buffer, 0)
    }

    fn strips(&mut self, buffer: &wgpu::Buffer, matrix: &Matrix, shard: &Shard) -> Result<()> {
        let (stored, strip_bytes) = (self.weights.matrix(&matrix.weight), matrix.strip_bytes());
        let [per_piece, per_task] =
            [PIECE_BYTES, TASK_BYTES].map(|bytes| bytes.div_ceil(strip_bytes));
        let codebook = matrix.codebook();
        self.device.queue.write_buffer(buffer, 0, codebook);
        for first in (0..shard.strip_count()).step_by(per_piece) {
            (self.piece).resize(per_piece.min(shard.strip_count() - first) * strip_bytes, 0);
            let tasks = self.piece.chunks_mut(per_task * strip_bytes).enumerate();
            parallel::map(tasks, |(task, strips)| {
                strips.fill(0);
                for (index, strip) in
                    (first + task * per_task..).zip(strips.chunks_mut(strip_bytes))
                {
                    matrix.pack(stored, shard, index, strip);
                }
            });
            self.send(buffer, codebook.len() + first * strip_bytes)?;
        }
        self.weights.release(&matrix.weight);
        Ok(())
    }

    fn send(&mut self, buffer: &wgpu::Buffer, offset: usize) -> Result<()> {
        self.device
            .queue
            .write_buffer(buffer, offset as u64, &self.piece);
        self.staged += self.piece.len();
        if self.staged >= PIECE_BYTES {
            self.device.wait()?;
            self.device.queue.submit([]);
            self.staged = 0;
        }
        self.device.check()
    }
}
