//! One row of a matrix, whether it lies in a file's blocks or in a lane of a strip.

use std::borrow::Cow;

use half::f16;

use super::{BLOCK, Encoding, F32, Format, Scheme, SuperBlock};

#[derive(Clone, Copy)]
pub enum Row<'a> {
    Blocks(&'a [u8]),
    Lane(Lane<'a>),
}

/// Reads one lane's items from a strip, front to back.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    pub strip: &'a [u8],
    pub lane: usize,
    pub lanes: usize,
}

impl<'a> From<&'a [u8]> for Row<'a> {
    fn from(blocks: &'a [u8]) -> Self {
        Self::Blocks(blocks)
    }
}

impl<'a> Row<'a> {
    /// The bytes of a row of floats, one after another. Integers become f32.
    pub fn floats(self, format: &Format, cols: usize) -> Cow<'a, [u8]> {
        match self {
            _ if format.is_integer() => {
                let mut numbers = vec![0.0; cols];
                self.decode(format, &mut numbers);
                numbers.into_iter().flat_map(f32::to_le_bytes).collect()
            }
            Self::Blocks(bytes) => bytes.into(),
            Self::Lane(mut lane) => {
                let mut bytes = vec![0; format.bytes(cols)];
                for out in bytes.chunks_exact_mut(format.block_bytes) {
                    out.copy_from_slice(lane.item(out.len()));
                }
                bytes.into()
            }
        }
    }

    /// Decodes the row exactly.
    pub fn decode(self, format: &Format, out: &mut [f32]) {
        match (self, format.encoding) {
            (Self::Blocks(bytes), _) => format.decode(bytes, out),
            (Self::Lane(mut lane), Encoding::Float(float)) => {
                let format = if format.is_integer() { &F32 } else { format };
                for out in out.chunks_mut(1) {
                    format.decode(lane.item(float.bytes()), out);
                }
            }
            (Self::Lane(mut lane), Encoding::Coded(scheme)) => {
                for out in out.chunks_exact_mut(scheme.super_block_len) {
                    scheme.decode(&lane.super_block(&scheme), out);
                }
            }
        }
    }
}

impl<'a> Lane<'a> {
    fn item(&mut self, size: usize) -> &'a [u8] {
        let all;
        (all, self.strip) = self.strip.split_at(size * self.lanes);
        &all[size * self.lane..][..size]
    }

    fn get<const N: usize>(&mut self) -> [u8; N] {
        self.item(N).try_into().expect("of that size")
    }

    /// Copies the row to a lane of a strip that may have another width.
    pub(super) fn copy(mut self, encoding: &Encoding, lane: usize, lanes: usize, to: &mut [u8]) {
        let mut slots = to;
        let mut items = |from: &mut Self, count: usize, size: usize| {
            for _ in 0..count {
                let all = slots.split_off_mut(..size * lanes).expect("as many items");
                all[size * lane..][..size].copy_from_slice(from.item(size));
            }
        };
        while !self.strip.is_empty() {
            match encoding {
                Encoding::Float(float) => items(&mut self, 1, float.bytes()),
                Encoding::Coded(scheme) => {
                    items(&mut self, scheme.header_bytes() / 2, 2);
                    for _ in 0..scheme.super_block_len / BLOCK {
                        let bytes = scheme.group_bytes();
                        items(&mut self, bytes, 1);
                        items(&mut self, (scheme.block_bytes() - bytes) / 4, 4);
                    }
                }
            }
        }
    }

    fn super_block(&mut self, scheme: &Scheme) -> SuperBlock {
        let (mut super_block, groups) = (SuperBlock::EMPTY, BLOCK / scheme.group);
        let numbers = [&mut super_block.scale, &mut super_block.min];
        for number in numbers.into_iter().take(scheme.header_bytes() / 2) {
            *number = f16::from_le_bytes(self.get());
        }
        for block in 0..scheme.super_block_len / BLOCK {
            if let Some(codebook) = &scheme.codebook {
                let (mut extras, mut words) = ([0; 4], [0; 3]);
                extras[..scheme.group_bytes()].fill_with(|| self.item(1)[0]);
                words[1 - codebook.sign_words()..=codebook.index_words()]
                    .fill_with(|| u32::from_le_bytes(self.get()));
                let packed = (u32::from_le_bytes(extras), words[0], [words[1], words[2]]);
                codebook.unpack(packed, &mut super_block, block, scheme.group);
                continue;
            }
            for group in block * groups..(block + 1) * groups {
                for bytes in &mut super_block.groups[..scheme.group_scale.bytes()] {
                    bytes[group] = self.item(1)[0];
                }
            }
            let (codes, (low, high)) = (
                &mut super_block.codes[block * BLOCK..][..BLOCK],
                scheme.planes(),
            );
            self.plane(codes, low, 0);
            if high > 0 {
                self.plane(codes, high, low);
            }
        }
        super_block
    }

    /// Reads `width` bits of each code, from bit `shift` up.
    fn plane(&mut self, codes: &mut [u8], width: usize, shift: usize) {
        let mask = (0xff >> (8 - width)) * 0x0101_0101;
        for quads in codes.as_chunks_mut().0.chunks_exact_mut(8 / width) {
            let word = u32::from_le_bytes(self.get());
            for (n, quad) in quads.iter_mut().enumerate() {
                let field = (word >> (n * width) & mask) << shift;
                *quad = (u32::from_le_bytes(*quad) | field).to_le_bytes();
            }
        }
    }
}
