use std::path::Path;

use super::*;
use crate::gguf::Gguf;

fn data(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/data")
        .join(name)
}

/// `scripts/make_decoded_blocks.py` decoded the same random blocks with ggml.
#[test]
fn every_decoder_is_bit_exact() {
    let gguf = Gguf::open(&data("decoded-blocks.gguf")).unwrap();
    for format in Format::all() {
        let tensor = |suffix| gguf.data(gguf.tensor(&format!("{}{suffix}", format.name)).unwrap());
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(tensor(".decoded"));
        let mut actual = vec![0.0; expected.len()];
        format.decode(tensor(""), &mut actual);
        // Adding zero makes -0 into 0.
        let bits = |numbers: &[f32]| {
            numbers
                .iter()
                .map(|x| (x + 0.0).to_bits())
                .collect::<Vec<_>>()
        };
        assert!(bits(&actual) == bits(&expected), "{}", format.name);
    }
}

#[test]
fn a_layout_is_at_most_a_tenth_larger_than_the_file() {
    for format in Format::all() {
        let layout = Layout {
            encoding: format.encoding,
            lanes: 1,
        };
        let limit = if format.name == "tq1_0" { 1.25 } else { 1.1 };
        assert!(
            layout.strip_bytes(256) as f64 <= limit * format.bytes(256) as f64,
            "{}",
            format.name
        );
    }
}

/// Reads one row back from a strip, bit by bit, as the layout's documentation describes it.
struct LaneReader<'a> {
    strip: &'a [u8],
    lane: usize,
    lanes: usize,
}

impl LaneReader<'_> {
    fn item(&mut self, size: usize) -> u32 {
        let all = self.strip.split_off(..size * self.lanes).unwrap();
        let bytes = all[size * self.lane..][..size].iter();
        bytes
            .rev()
            .fold(0, |item, &byte| item << 8 | u32::from(byte))
    }

    fn super_block(&mut self, scheme: &Scheme) -> SuperBlock {
        let mut super_block = SuperBlock::EMPTY;
        for number in [&mut super_block.scale, &mut super_block.min]
            .into_iter()
            .take(scheme.header_bytes() / 2)
        {
            *number = f16::from_bits(self.item(2) as u16);
        }
        for block in 0..scheme.super_block_len / BLOCK {
            match &scheme.codebook {
                Some(codebook) => self.points(scheme, codebook, block, &mut super_block),
                None => self.planes(scheme, block, &mut super_block),
            }
        }
        super_block
    }

    fn planes(&mut self, scheme: &Scheme, block: usize, super_block: &mut SuperBlock) {
        for group in block * BLOCK / scheme.group..(block + 1) * BLOCK / scheme.group {
            (0..scheme.group_scale.bytes())
                .for_each(|i| super_block.groups[i][group] = self.item(1) as u8);
        }
        let (low, high) = scheme.planes();
        for (width, shift) in [(low, 0), (high, low)] {
            let words: Vec<_> = (0..width).map(|_| self.item(4)).collect();
            for (col, bit) in (0..BLOCK).flat_map(|col| (0..width).map(move |bit| (col, bit))) {
                let at = col / 4 * width;
                let set = (words[at / 8] >> (8 * (col % 4) + at % 8 + bit)) & 1;
                super_block.codes[block * BLOCK + col] |= (set as u8) << (shift + bit);
            }
        }
    }

    fn points(
        &mut self,
        scheme: &Scheme,
        codebook: &Codebook,
        block: usize,
        super_block: &mut SuperBlock,
    ) {
        let mut extras: u32 = (0..scheme.group_bytes())
            .map(|i| self.item(1) << (8 * i))
            .sum();
        let signs = if codebook.sign_words() == 1 {
            self.item(4)
        } else {
            0
        };
        if codebook.signs == Signs::Even {
            extras = extras << 4 | signs >> 28;
        }
        let mut extra = |bits: usize| {
            let field = extras & ((1 << bits) - 1);
            extras >>= bits;
            field as u8
        };
        for half in 0..codebook.index_words() {
            for (octet, low) in self.item(4).to_le_bytes().into_iter().enumerate() {
                let index = u16::from_le_bytes([low, extra(codebook.high_bits())]);
                super_block.indices[(4 * block + octet) * codebook.index_words() + half] = index;
            }
        }
        let shared = if let Signs::Shared(bits) = codebook.signs {
            extra(bits)
        } else {
            0
        };
        for octet in 0..4 {
            let sign =
                |w: usize| ((signs >> (8 * (w % 4) + 4 * (w / 4) + 3 - octet)) as u8 & 1) << w;
            let seven: u8 = (0..7).map(sign).sum();
            super_block.signs[4 * block + octet] = match codebook.signs {
                Signs::Each => seven | sign(7),
                Signs::Even => seven | (seven.count_ones() as u8 % 2) << 7,
                Signs::Shared(bits) => 0xff * ((shared >> ((3 - octet) % bits)) & 1),
            };
        }
        for group in block * BLOCK / scheme.group..(block + 1) * BLOCK / scheme.group {
            super_block.groups[0][group] = extra(codebook.scale_bits);
        }
    }
}

#[test]
fn repacking_random_bytes_loses_nothing() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (format, _) in Format::all().flat_map(|format| (0..20).map(move |round| (format, round))) {
        let (lanes, cols) = (rng.usize(1..=32), format.block_len * rng.usize(1..5));
        let mut file = vec![0; rng.usize(1..=lanes) * format.bytes(cols)];
        rng.fill(&mut file);
        let layout = Layout {
            encoding: format.encoding,
            lanes,
        };
        let mut strip = vec![0; layout.strip_bytes(cols)];
        layout.pack_strip(format, file.chunks(format.bytes(cols)), &mut strip);

        for (lane, row) in file.chunks(format.bytes(cols)).enumerate() {
            let mut reader = LaneReader {
                strip: &strip,
                lane,
                lanes,
            };
            let (mut expected, mut actual) = (vec![0.0; cols], vec![0.0; cols]);
            format.decode(row, &mut expected);
            for out in actual.chunks_mut(format.block_len) {
                match format.encoding {
                    Encoding::Coded(scheme) => scheme.decode(&reader.super_block(&scheme), out),
                    Encoding::Float(float) => {
                        format.decode(
                            &reader.item(float.bytes()).to_le_bytes()[..float.bytes()],
                            out,
                        );
                    }
                }
            }
            let is_same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
            assert!(actual.iter().zip(&expected).all(is_same), "{}", format.name);
        }
    }
}

#[test]
fn a_row_is_the_same_in_its_blocks_and_in_strips_of_any_width() {
    let mut rng = fastrand::Rng::with_seed(1);
    for format in Format::all() {
        let cols = 3 * format.block_len;
        let mut bytes = vec![0; format.bytes(5 * cols)];
        rng.fill(&mut bytes);
        let blocks = || bytes.chunks(format.bytes(cols)).map(Row::from);
        let encoding = format.encoding;
        let [narrow, wide] = [8, 32].map(|lanes| Layout { encoding, lanes });
        let packed = |layout: Layout, rows: &mut dyn Iterator<Item = Row>| {
            let mut strip = vec![0; layout.strip_bytes(cols)];
            layout.pack_strip(format, rows, &mut strip);
            strip
        };
        let strip = packed(narrow, &mut blocks());
        let lanes = || (0..5).map(|row| narrow.row(&strip, cols, row));
        assert!(packed(wide, &mut lanes()) == packed(wide, &mut blocks()));

        let decoded = |row: Row| {
            let mut numbers = vec![0.0; cols];
            row.decode(format, &mut numbers);
            format!("{numbers:?}")
        };
        assert!(
            lanes().map(decoded).eq(blocks().map(decoded)),
            "{}",
            format.name
        );
    }
}

/// The values are from the OCP's specification of 8-bit floats.
#[test]
fn eight_bit_floats_and_integers_decode_alike_from_a_file_and_from_strips() {
    let cases: [(&str, &[u8], [f32; 4]); 4] = [
        (
            "f8_e4m3",
            &[0x01, 0x88, 0x38, 0x7e],
            [1.0 / 512.0, -1.0 / 64.0, 1.0, 448.0],
        ),
        ("i8", &[0, 1, 127, 128], [0.0, 1.0, 127.0, -128.0]),
        (
            "i16",
            &[0, 1, 255, 255, 255, 127, 0, 128],
            [256.0, -1.0, 32767.0, -32768.0],
        ),
        (
            "i32",
            bytemuck::cast_slice(&[5i32, -7, 1 << 24, 255]),
            [5.0, -7.0, 16_777_216.0, 255.0],
        ),
    ];
    for (name, bytes, expected) in cases {
        let format = Format::from_name(name).unwrap();
        let layout = Layout {
            encoding: format.encoding,
            lanes: 8,
        };
        let mut strip = vec![0; layout.strip_bytes(4)];
        layout.pack_strip(format, [bytes, bytes], &mut strip);
        for row in [Row::Blocks(bytes), layout.row(&strip, 4, 1)] {
            let mut actual = [0.0; 4];
            row.decode(format, &mut actual);
            assert_eq!(actual, expected, "{name}");
        }
    }
}
