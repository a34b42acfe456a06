//! Reads the towers that Ollama's converter puts inside a model as if they were an `mmproj` file.
//!
//! The facts come from `convert/` in Ollama's releases, and from its `llama/compat/` and
//! `model/models/`. What the converter does not record gets the published models' value.

use std::collections::BTreeMap;

use kiln_base::Result;
use kiln_formats::gguf::{FromValue, Gguf, Metadata};

use super::file::{ProjectorFile, TowerTensor, bad_tensor};
use crate::models::architecture;

struct EmbeddedTower {
    architectures: &'static [&'static str],
    /// The word for the tower in its keys.
    sense: &'static str,
    projector_type: &'static str,
    epsilon: f32,
    /// The mean and the standard deviation of each channel of a picture.
    normalisation: Option<[[f32; 3]; 2]>,
    /// Parts of Ollama's names of tensors, each with llama.cpp's. They are replaced in this order.
    names: &'static [(&'static str, &'static str)],
    /// Does what renaming cannot. It also gets the model's keys, without their architecture.
    finish: fn(&mut ProjectorFile, &Metadata) -> Result<()>,
}

const HALVES: [[f32; 3]; 2] = [[0.5; 3]; 2];
const CLIP: [[f32; 3]; 2] = [
    [0.481_454_67, 0.457_827_5, 0.408_210_72],
    [0.268_629_55, 0.261_302_6, 0.275_777_1],
];
const PATCH_KERNEL: &str = "v.patch_embd.weight";

const TOWERS: &[EmbeddedTower] = &[
    EmbeddedTower {
        architectures: &["gemma3"],
        projector_type: "gemma3",
        names: SIGLIP_NAMES,
        finish: gemma3,
        ..VISION
    },
    EmbeddedTower {
        architectures: &["gemma4"],
        projector_type: "gemma4v",
        normalisation: Some([[0.0; 3], [1.0; 3]]),
        finish: unpack_clamps,
        ..VISION
    },
    EmbeddedTower {
        architectures: &["gemma4"],
        sense: "audio",
        projector_type: "gemma4a",
        epsilon: 1e-6,
        normalisation: None,
        names: CONFORMER_NAMES,
        finish: |file, _| {
            file.assume("clip.audio.num_mel_bins", 128u32);
            Ok(())
        },
    },
    EmbeddedTower {
        architectures: &["lfm2"],
        projector_type: "lfm2",
        names: SIGLIP_NAMES,
        finish: lfm2,
        ..VISION
    },
    EmbeddedTower {
        architectures: &["mistral3"],
        projector_type: "pixtral",
        epsilon: 1e-5,
        normalisation: Some(CLIP),
        names: PIXTRAL_NAMES,
        finish: pixtral,
        ..VISION
    },
    EmbeddedTower {
        architectures: &["qwen25vl"],
        projector_type: "qwen2.5vl_merger",
        normalisation: Some(CLIP),
        names: QWEN_NAMES,
        finish: qwen25,
        ..VISION
    },
    QWEN3,
];

const QWEN3: EmbeddedTower = EmbeddedTower {
    architectures: &["qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"],
    projector_type: "qwen3vl_merger",
    names: QWEN_NAMES,
    finish: qwen3,
    ..VISION
};

/// What most entries have in common.
const VISION: EmbeddedTower = EmbeddedTower {
    architectures: &[],
    sense: "vision",
    projector_type: "",
    epsilon: 1e-6,
    normalisation: Some(HALVES),
    names: &[],
    finish: |_, _| Ok(()),
};

/// Each entry is Ollama's key and llama.cpp's, after `vision.`. The other keys have the same names.
const KEYS: &[(&str, &str)] = &[
    ("longest_edge", "image_max_pixels"),
    ("max_pixels_tolerance", "preproc_max_pixels_tolerance"),
    ("max_tiles", "preproc_max_tiles"),
    ("min_tiles", "preproc_min_tiles"),
    ("shortest_edge", "image_min_pixels"),
    ("tile_size", "preproc_tile_size"),
];

/// The converter does not know SigLIP's names in transformers 5, and so leaves most of them alone.
const SIGLIP_NAMES: &[(&str, &str)] = &[
    ("model.vision_tower.", "v."),
    ("vision_tower.", "v."),
    ("v.embeddings.", "v."),
    ("v.encoder.layers.", "v.blk."),
    ("v.patch_embedding.", "v.patch_embd."),
    ("v.position_embedding.", "v.position_embd."),
    ("v.post_layernorm.", "v.post_ln."),
    (".layer_norm1.", ".ln1."),
    (".layer_norm2.", ".ln2."),
    (".attn_output.", ".attn_out."),
    (".mlp.fc1.", ".ffn_up."),
    (".mlp.fc2.", ".ffn_down."),
    ("mm.mm_", "mm."),
    ("mm.layer_norm.", "mm.input_norm."),
];

const CONFORMER_NAMES: &[(&str, &str)] = &[
    ("a.pre_encode.out.", "a.input_projection."),
    ("mm.a.fc.", "a.pre_encode.out."),
    (".ln1.", ".attn_pre_norm."),
    (".ln2.", ".attn_post_norm."),
    (".layer_pre_norm.", ".ln2."),
    (".linear_pos.", ".attn_k_rel."),
];

const PIXTRAL_NAMES: &[(&str, &str)] = &[
    ("v.patch_conv.", "v.patch_embd."),
    ("v.encoder_norm.", "v.pre_ln."),
    (".attn_norm.", ".ln1."),
    (".ffn_norm.", ".ln2."),
    (".attn_output.", ".attn_out."),
    ("mm.norm.", "mm.input_norm."),
    (".merging_layer.", "."),
    ("mm.linear_", "mm."),
];

const QWEN_NAMES: &[(&str, &str)] = &[
    ("v.patch_embd_0.", "v.patch_embd."),
    ("v.patch_embd_1.weight", "v.patch_embd.weight.1"),
    ("v.patch_embed.", "v.patch_embd."),
    ("v.pos_embed.", "v.position_embd."),
    (".norm1.", ".ln1."),
    (".norm2.", ".ln2."),
    (".mlp.linear_fc1.", ".ffn_up."),
    (".mlp.linear_fc2.", ".ffn_down."),
    ("v.merger.ln_q.", "v.post_ln."),
    ("v.merger.norm.", "v.post_ln."),
    ("v.merger.mlp.", "mm."),
    ("v.merger.linear_fc1.", "mm.0."),
    ("v.merger.linear_fc2.", "mm.2."),
    ("v.deepstack_merger.", "v.deepstack."),
    (".linear_fc", ".fc"),
];

/// Whether a model has a tower inside that Kiln supports. One with another tower counts as a text
/// model.
pub fn has_towers(metadata: &Metadata, gguf: &Gguf) -> bool {
    towers_of(metadata, gguf).next().is_some()
}

fn towers_of(metadata: &Metadata, gguf: &Gguf) -> impl Iterator<Item = &'static EmbeddedTower> {
    let architecture = architecture(metadata).unwrap_or_default();
    TOWERS.iter().filter(move |tower| {
        tower.architectures.contains(&architecture)
            && (gguf.tensors().iter()).any(|tensor| tower.owns(&tensor.name))
    })
}

/// Replaces a model's keys and tensors by those of its towers.
pub fn translate(file: &mut ProjectorFile) -> Result<()> {
    // Since release 0.30, Qwen's tower is a layer of its own in llama.cpp's form, but may lack these.
    if file.metadata.get("clip.projector_type")? == Some(QWEN3.projector_type) {
        QWEN3.assume_keys(file);
    }
    let towers = Vec::from_iter(towers_of(&file.metadata, &file.gguf));
    if towers.is_empty() {
        return Ok(());
    }
    let keys = known_keys(&std::mem::take(&mut file.metadata))?;
    let tensors = std::mem::take(&mut file.tensors);
    for tower in towers {
        tower.add_keys(file, &keys);
        tower.add_tensors(file, &tensors);
        (tower.finish)(file, &keys)?;
    }
    Ok(())
}

/// The architecture's own keys without their prefix. The converter writes 0 or an empty array for
/// what a checkpoint's config leaves out, and those are dropped, as is `false`.
fn known_keys(metadata: &Metadata) -> Result<Metadata> {
    let (prefix, mut keys) = (format!("{}.", architecture(metadata)?), Metadata::default());
    for (key, value) in metadata.iter() {
        let is_known = f32::from_value(value) != Some(0.0) && value.array_len() != Some(0);
        if let Some(key) = key.strip_prefix(&prefix).filter(|_| is_known) {
            keys.set(key, value.clone());
        }
    }
    Ok(keys)
}

impl EmbeddedTower {
    fn owns(&self, tensor: &str) -> bool {
        let has = |prefixes: &[&str]| prefixes.iter().any(|it| tensor.starts_with(it));
        let is_audio = has(&["a.", "mm.a."]);
        match self.sense {
            "audio" => is_audio,
            _ => !is_audio && has(&["v.", "mm.", "vision_tower.", "model.vision_tower."]),
        }
    }

    fn add_keys(&self, file: &mut ProjectorFile, keys: &Metadata) {
        let (sense, clip) = (self.sense, &mut file.metadata);
        for (key, value) in keys.iter() {
            if let Some((_, key)) = key.split_once('.').filter(|it| it.0 == sense) {
                let usual = KEYS.iter().find(|it| it.0 == key).map_or(key, |it| it.1);
                clip.set(format!("clip.{sense}.{usual}"), value.clone());
            }
        }
        clip.set(format!("clip.has_{sense}_encoder"), true);
        clip.set(format!("clip.{sense}.projector_type"), self.projector_type);
        self.assume_keys(file);
    }

    fn assume_keys(&self, file: &mut ProjectorFile) {
        let epsilon = format!("clip.{}.attention.layer_norm_epsilon", self.sense);
        file.assume(&epsilon, self.epsilon);
        if let Some([mean, std]) = self.normalisation {
            file.assume("clip.vision.image_mean", &mean[..]);
            file.assume("clip.vision.image_std", &std[..]);
        }
    }

    fn add_tensors(&self, file: &mut ProjectorFile, tensors: &BTreeMap<String, TowerTensor>) {
        for (name, tensor) in tensors.iter().filter(|it| self.owns(it.0)) {
            let name = (self.names.iter()).fold(name.clone(), |name, (own, usual)| {
                name.replacen(own, usual, 1)
            });
            // SigLIP's pooling head is in some checkpoints, and no model here reads it.
            if !name.starts_with("v.head.") {
                file.tensors.insert(name, tensor.clone());
            }
        }
    }
}

/// Only the number of tokens says how many patches are pooled.
fn gemma3(file: &mut ProjectorFile, keys: &Metadata) -> Result<()> {
    let count = |key| keys.get::<u32>(key);
    if let Some(tokens) = count("mm.tokens_per_image")?
        && let Some(side) = count("vision.image_size")?
        && let Some(patch) = count("vision.patch_size")?
    {
        let merge = side / patch / tokens.isqrt();
        file.assume("clip.vision.projector.scale_factor", merge);
    }
    Ok(())
}

/// Early files of Gemma 4 have the bounds of all their clipped linears in one tensor.
fn unpack_clamps(file: &mut ProjectorFile, _: &Metadata) -> Result<()> {
    const PACKED: &str = "v.clamp_data";
    const LINEARS: [&str; 7] = [
        "attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down",
    ];
    const BOUNDS: [&str; 4] = ["input_min", "input_max", "output_min", "output_max"];

    let Some(packed) = file.tensors.remove(PACKED) else {
        return Ok(());
    };
    let layers = (0..).map(|layer| LINEARS.map(|linear| format!("v.blk.{layer}.{linear}")));
    let layers = layers.take_while(|it| file.tensors.contains_key(&format!("{}.weight", it[0])));
    let linears = Vec::from_iter(layers.flatten().chain(["mm.input_projection".into()]));
    let packed = (packed.with_rows(linears.len())).filter(|it| it.dims[0] == BOUNDS.len());
    let packed = packed.ok_or_else(|| bad_tensor(PACKED, "has the wrong shape"))?;
    for (row, linear) in linears.iter().enumerate() {
        for (at, bound) in BOUNDS.iter().enumerate() {
            let packed = packed.clone();
            let number = TowerTensor::derived(&[1], move || {
                let mut bounds = [0.0; BOUNDS.len()];
                packed.add_row(row, 1.0, &mut bounds);
                // A linear that does not clip has zeros.
                let is_set = bounds[at & !1] < bounds[at | 1];
                let unbounded = [f32::MIN, f32::MAX][at % 2];
                vec![if is_set { bounds[at] } else { unbounded }]
            });
            let name = format!("{linear}.{bound}");
            file.tensors.entry(name).or_insert(number);
        }
    }
    Ok(())
}

fn lfm2(file: &mut ProjectorFile, keys: &Metadata) -> Result<()> {
    if keys.get("vision.do_image_splitting")? != Some(true) {
        file.metadata.set("clip.vision.preproc_max_tiles", 1u32);
    }
    // Under a name that the converter does not know, the patch embedding stays a matrix whose rows go
    // pixel by pixel.
    file.change([PATCH_KERNEL, ""], |kernel| match kernel.dims[..] {
        [cols, rows] => cols.is_multiple_of(3).then(|| {
            TowerTensor::derived(&[cols, rows], move || {
                let (numbers, pixels) = (kernel.floats(), cols / 3);
                let source = |at: usize| at - at % cols + at % pixels * 3 + at % cols / pixels;
                (0..numbers.len()).map(|at| numbers[source(at)]).collect()
            })
        }),
        _ => Some(kernel),
    })
}

/// The converter leaves the halves of each head apart, where llama.cpp's makes RoPE's pairs adjacent.
fn pixtral(file: &mut ProjectorFile, keys: &Metadata) -> Result<()> {
    let merge = keys.get("spatial_merge_size")?.unwrap_or(2u32);
    file.assume("clip.vision.spatial_merge_size", merge);
    file.assume("clip.vision.image_size", 1540u32);
    let heads: usize = keys.require("vision.attention.head_count")?;
    for suffix in [".attn_q.weight", ".attn_k.weight"] {
        file.change(["v.blk.", suffix], |weight| {
            let half = Some(weight.shape().1 / heads / 2).filter(|&half| half > 0)?;
            weight.permuted((0..half).flat_map(|pair| [pair, half + pair]).collect())
        })?;
    }
    Ok(())
}

/// llama.cpp's key has a flag for each layer with windows, and Ollama's lists the other layers.
fn qwen25(file: &mut ProjectorFile, keys: &Metadata) -> Result<()> {
    if let Some(full) = keys.get::<Vec<usize>>("vision.fullatt_block_indexes")? {
        let layers: usize = keys.require("vision.block_count")?;
        let mut is_windowed = vec![1u8; layers.min(file.tensors.len())];
        for layer in full {
            if let Some(flag) = is_windowed.get_mut(layer) {
                *flag = 0;
            }
        }
        file.assume("clip.vision.n_wa_pattern", &is_windowed[..]);
    }
    Ok(())
}

/// The kernels of a video's two frames are one tensor, and DeepStack's mergers are numbered in turn
/// and not by their layers.
fn qwen3(file: &mut ProjectorFile, keys: &Metadata) -> Result<()> {
    let both = file.tensor(PATCH_KERNEL)?;
    let [width, height, 2, planes] = both.dims[..] else {
        return Err(bad_tensor(PATCH_KERNEL, "has the wrong shape"));
    };
    for (frame, suffix) in ["", ".1"].iter().enumerate() {
        let both = both.clone();
        let kernel = TowerTensor::derived(&[width, height, planes], move || {
            let numbers = both.floats();
            let planes = numbers.chunks_exact(width * height).skip(frame).step_by(2);
            planes.flatten().copied().collect()
        });
        let name = format!("{PATCH_KERNEL}{suffix}");
        file.tensors.insert(name, kernel);
    }

    let layers: Option<Vec<usize>> = keys.get("vision.deepstack_visual_indexes")?;
    let by_layer = |name: &str| {
        let (index, rest) = name.strip_prefix("v.deepstack.")?.split_once('.')?;
        let layer = layers.as_ref()?.get(index.parse::<usize>().ok()?)?;
        Some(format!("v.deepstack.{layer}.{rest}"))
    };
    let tensors = std::mem::take(&mut file.tensors).into_iter();
    let tensors = tensors.map(|(name, tensor)| (by_layer(&name).unwrap_or(name), tensor));
    file.tensors = tensors.collect();
    Ok(())
}
