//! Fills buffers with a model's weights, in bounded pieces: running out of staging memory loses
//! the device, and the host should never hold a second copy of the model.

use std::ops::Range;

use kiln_backend::{Strips, Weights};
use kiln_base::{Result, parallel};
use kiln_ir::{Graph, Op, Value};

use super::blueprint::Contents;
use super::device::DeviceHandle;
use super::matrix::{GpuMatrix, WeightShard};

/// Weights are uploaded in pieces of this size. One piece is being copied while the next is
/// repacked.
const PIECE_BYTES: usize = 32 << 20;
/// The bytes that a thread repacks at a time: enough to be worth a staging buffer, and few enough
/// to stay in its cache.
const TASK_BYTES: usize = 512 << 10;

pub struct Uploader<'a> {
    device: &'a DeviceHandle,
    weights: &'a Weights,
    /// Called with the size of each piece that has been written, to report progress.
    advance: &'a dyn Fn(usize),
    /// The bytes written since the last submission.
    staged: usize,
}

/// One shard of a matrix, on its way to a buffer.
pub struct ShardUpload<'a> {
    pub matrix: &'a GpuMatrix,
    pub shard: &'a WeightShard,
    /// The host's own strips, if it has them. They are quicker to convert than the file's rows.
    pub packed: Option<Strips<'a>>,
}

impl<'a> Uploader<'a> {
    pub fn new(device: &'a DeviceHandle, weights: &'a Weights, advance: &'a dyn Fn(usize)) -> Self {
        Self {
            device,
            weights,
            advance,
            staged: 0,
        }
    }

    pub fn fill(
        &mut self,
        buffer: &wgpu::Buffer,
        contents: &Contents,
        graph: &Graph,
    ) -> Result<()> {
        match contents {
            Contents::Vectors(values) => self.vectors(buffer, values, graph),
            Contents::Weights(matrix, shard) => {
                let upload = ShardUpload {
                    matrix,
                    shard,
                    packed: None,
                };
                self.matrices(buffer, &upload, |_| true)?;
                self.weights.release(&matrix.weight);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn finish(self) -> Result<()> {
        self.device.queue.submit([]);
        self.device.wait()
    }

    fn vectors(&mut self, buffer: &wgpu::Buffer, values: &[Value], graph: &Graph) -> Result<()> {
        let mut numbers = Vec::new();
        for &value in values {
            let Op::Param(param) = graph.op_of(value) else {
                unreachable!("only a parameter is a vector")
            };
            numbers.extend(self.weights.vector(param));
            numbers.resize(numbers.len().next_multiple_of(Contents::VECTOR_STEP), 0.0);
        }
        (self.device.queue).write_buffer(buffer, 0, bytemuck::cast_slice(&numbers));
        self.sent(size_of_val(&numbers[..]))
    }

    /// Writes those matrices of the stack that are `wanted`.
    pub fn matrices(
        &mut self,
        buffer: &wgpu::Buffer,
        upload: &ShardUpload,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let &ShardUpload {
            matrix,
            shard,
            packed,
        } = upload;
        let (stored, strip_bytes) = (self.weights.matrix(&matrix.weight), matrix.strip_bytes());
        let device = self.device;
        let (queue, codebook) = (&device.queue, matrix.codebook());
        queue.write_buffer(buffer, 0, codebook);

        let (per_matrix, per_task) = (shard.strips.len(), TASK_BYTES.div_ceil(strip_bytes));
        let mut tasks: Vec<Range<usize>> = Vec::new();
        let indices = (0..).zip(shard.matrices.clone());
        for (index, _) in indices.filter(|&(_, in_stack)| wanted(in_stack)) {
            let (start, end) = (index * per_matrix, (index + 1) * per_matrix);
            tasks.extend(
                (start..end)
                    .step_by(per_task)
                    .map(|at| at..end.min(at + per_task)),
            );
        }
        for piece in tasks.chunks(PIECE_BYTES.div_ceil(per_task * strip_bytes)) {
            let sizes = parallel::collect(piece.iter(), |strips| {
                let mut bytes = vec![0; strips.len() * strip_bytes];
                let each = strips.clone().zip(bytes.chunks_mut(strip_bytes));
                match packed.filter(|packed| matrix.can_take(packed)) {
                    Some(packed) => {
                        each.for_each(|(index, to)| matrix.take(packed, shard, index, to))
                    }
                    None => stored.with_rows(matrix.rows_of(shard, strips.clone()), |rows| {
                        each.for_each(|(index, to)| matrix.pack(rows, shard, index, to))
                    }),
                }
                let offset = codebook.len() + strips.start * strip_bytes;
                let _watch = device.watch();
                queue.write_buffer(buffer, offset as u64, &bytes);
                bytes.len()
            });
            self.sent(sizes.into_iter().sum())?;
        }
        Ok(())
    }

    fn sent(&mut self, bytes: usize) -> Result<()> {
        (self.advance)(bytes);
        self.staged += bytes;
        if self.staged >= PIECE_BYTES / 2 {
            self.device.wait()?;
            self.device.queue.submit([]);
            self.staged = 0;
        }
        self.device.check()
    }
}
