//! The parameters of a layout, in the words of the plan format. A reader takes a tensor's strips
//! only if it would describe its own in the same words.

use kiln_formats::quant::{Encoding, FLOAT_STEP, GroupScale, Signs};
use serde_json::{Value, json};

pub fn describe(encoding: &Encoding) -> Value {
    let scheme = match encoding {
        Encoding::Float(float) => return json!({ "bytes": float.bytes(), "step": FLOAT_STEP }),
        Encoding::Coded(scheme) => scheme,
    };
    let codebook = scheme.codebook.map(|codebook| {
        json!({
            "points": codebook.points.entries().len(),
            "index_words": codebook.index_words(),
            "signs": match codebook.signs {
                Signs::Each => json!("each"),
                Signs::Even => json!("even"),
                Signs::Shared(bits) => json!(bits),
            },
            "scale_bits": codebook.scale_bits,
        })
    });
    json!({
        "planes": scheme.planes(),
        "table": scheme.table,
        "zero": scheme.zero,
        "span": scheme.super_block_len,
        "span_halves": scheme.header_bytes() / 2,
        "group": scheme.group,
        "group_scale": match scheme.group_scale {
            GroupScale::None => "none",
            GroupScale::Int => "int",
            GroupScale::IntAndMin => "int_and_min",
            GroupScale::Nibbles => "nibbles",
            GroupScale::E8M0 => "e8m0",
            GroupScale::E4M3 => "e4m3",
        },
        "codebook": codebook,
    })
}
