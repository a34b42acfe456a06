//! Random tensors for whatever a graph names.

use std::collections::HashMap;

use fastrand::Rng;
use half::{bf16, f16};
use kiln_formats::quant::{BLOCK, Encoding, F32, Float, Format};
use kiln_ir::{Graph, Op};

use crate::{TensorData, Tensors};

pub struct RandomTensors(HashMap<String, (&'static Format, Vec<u8>)>);

impl RandomTensors {
    pub fn new(graph: &Graph, rng: &mut Rng) -> Self {
        let mut tensors: HashMap<String, (&Format, Vec<u8>)> = HashMap::new();
        for node in graph.nodes() {
            let (name, format, len) = match &node.op {
                Op::Param(op) => (&op.tensor, &F32, op.start + op.width),
                Op::Weight(op) => {
                    let rows = op.source_row(op.stack - 1, op.rows - 1) + 1;
                    (
                        &op.tensor,
                        Format::from_name(&op.format).unwrap(),
                        rows * op.cols,
                    )
                }
                _ => continue,
            };
            let (_, bytes) = tensors.entry(name.clone()).or_insert((format, Vec::new()));
            // The name's first word says what range suits the tensor.
            let draw = |rng: &mut Rng, index: usize| match name.split('.').next() {
                // Quantising a block of these values to int8, or half a block, loses nothing.
                Some("table") if index.is_multiple_of(BLOCK / 2) => [-1.0, 1.0][rng.usize(..2)],
                Some("table") => f32::from(rng.i8(-127..=127)) / 127.0,
                Some("positive") => 0.5 + rng.f32(),
                Some("negative") => -rng.f32(),
                Some("small") => 0.4 * rng.f32() - 0.2,
                _ => 2.0 * rng.f32() - 1.0,
            };
            while bytes.len() < format.bytes(len) {
                let index = bytes.len() / format.block_bytes;
                match format.encoding {
                    _ if format.is_integer() => {
                        bytes.extend(&rng.i32(-2..12).to_le_bytes()[..format.block_bytes])
                    }
                    // Every code up to 1.875 occurs, with either sign.
                    Encoding::Float(Float::E4M3) => bytes.push(rng.u8(..) & 0xbf),
                    Encoding::Float(Float::F32) => bytes.extend(draw(rng, index).to_le_bytes()),
                    Encoding::Float(Float::F16) => {
                        bytes.extend(f16::from_f32(draw(rng, index)).to_le_bytes())
                    }
                    Encoding::Float(Float::BF16) => {
                        bytes.extend(bf16::from_f32(draw(rng, index)).to_le_bytes())
                    }
                    Encoding::Coded(_) => bytes.extend(block(format, rng)),
                }
            }
        }
        Self(tensors)
    }

    pub fn decoded(&self, name: &str) -> Vec<f32> {
        let (format, bytes) = &self.0[name];
        let mut numbers = vec![0.0; bytes.len() / format.block_bytes * format.block_len];
        format.decode(bytes, &mut numbers);
        numbers
    }
}

/// Returns a block of random bytes, so that every code occurs, whose scales keep the weights at a
/// modest size.
fn block(format: &Format, rng: &mut Rng) -> Vec<u8> {
    let (mut bytes, mut weights) = (vec![0; format.block_bytes], vec![0.0f32; format.block_len]);
    loop {
        rng.fill(&mut bytes);
        format.decode(&bytes, &mut weights);
        if weights.iter().all(|w| w.abs() < 1.0) && weights.iter().any(|w| w.abs() > 0.1) {
            return bytes;
        }
    }
}

impl Tensors for RandomTensors {
    fn get(&self, name: &str) -> Option<TensorData<'_>> {
        self.0
            .get(name)
            .map(|(format, bytes)| TensorData::blocks(format, bytes))
    }
}
