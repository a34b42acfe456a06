//! A plan, plain or packed: opened, verified and run.
//!
//! An input is sections, each as [`MARK`], its tag, its flags and its payload. Their lengths and
//! checksums are added here, from the format's description, and so are a packed plan's weights.

use std::path::{Path, PathBuf};

use kiln_base::Result;
use kiln_engine::compile::Compiled;
use kiln_engine::plan::{self, Packing, Plan};
use kiln_formats::gguf::{Embedded, Gguf, TensorInfo};
use kiln_formats::quant::{Format, Striping};
use serde_json::{Value, from_slice, from_value};

use super::gguf::drop_vocabulary;
use super::{FILLER, MODELS, Reached, put, split, steps, temporary_folder};

const MARK: &[u8] = b"\xff\xfe\xfd";
/// The tag and the flags.
const HEAD_BYTES: usize = 8;
/// No section: its flags are a place in the finished file, and its payload is written there.
const DAMAGE: &[u8] = b"HARM";

pub fn run(settings: u8, sections: &[u8], reached: &mut Reached) -> Result<()> {
    let folder = temporary_folder();
    let plan = Plan::open(&put(folder.path(), "plan", &seal(sections)))?;
    *reached = Reached::Parsed;
    plan.verify()?;
    steps::run(settings, &plan.model, reached)
}

fn seal(sections: &[u8]) -> Vec<u8> {
    let parts = split(sections, MARK).into_iter();
    let parts = parts.filter_map(|part| part.split_first_chunk::<HEAD_BYTES>());
    let (damage, sections): (Vec<_>, Vec<_>) = parts.partition(|it| it.0.starts_with(DAMAGE));
    let count = sections.len() as u32;
    let mut file = [b"KILNPLAN", &2u32.to_le_bytes()[..], &count.to_le_bytes()].concat();
    for &(head, payload) in &sections {
        let confined = head.starts_with(b"WGTS").then(|| confine(payload));
        let (confined, start) = (confined.flatten(), file.len());
        let payload = confined.as_deref().unwrap_or(payload);
        file.extend([head, &(payload.len() as u64).to_le_bytes(), payload].concat());
        file.extend(crc32fast::hash(&file[start..]).to_le_bytes());
    }
    if let Some((_, table)) = sections.iter().find(|it| it.0.starts_with(b"PACK")) {
        file.resize(file.len().next_multiple_of(4096), 0);
        file.extend(weights(table).unwrap_or_default());
    }
    for (&[.., a, b, c, d], bytes) in damage {
        let place = u32::from_le_bytes([a, b, c, d]) as usize % file.len();
        (file[place..].iter_mut().zip(bytes)).for_each(|(old, new)| *old = *new);
    }
    file
}

/// Points a manifest at the test model of its name, or at nothing, so that no other file is read.
fn confine(manifest: &[u8]) -> Option<Vec<u8>> {
    let mut manifest: Value = from_slice(manifest).ok()?;
    let name = Path::new(manifest["relative"].as_str()?).file_name();
    let model = MODELS.iter().find(|path| path.file_name() == name);
    manifest["absolute"] = model.and_then(|it| it.to_str()).unwrap_or_default().into();
    manifest["relative"] = "missing".into();
    Some(manifest.to_string().into_bytes())
}

/// As many bytes as `table` describes, then their fingerprint and their checksum.
fn weights(table: &[u8]) -> Option<Vec<u8>> {
    let table: Value = from_slice(table).ok()?;
    let size = |value: &Value| value.as_u64()?.try_into().ok();
    let (mut fingerprint, mut checksum) = (crc32fast::Hasher::new(), crc32fast::Hasher::new());
    let mut end = 0;
    for entry in table["tensors"].as_array()? {
        let strips = size(&entry["strips"]["lanes"]).zip(size(&entry["strips"]["cols"]));
        let tensor = Embedded {
            info: TensorInfo {
                name: String::new(),
                dims: from_value(entry["dims"].clone()).ok()?,
                format: Format::from_name(entry["format"].as_str()?)?,
            },
            striping: strips.map(|(lanes, cols)| Striping { lanes, cols }),
            start: size(&entry["offset"])?,
        };
        end = tensor.start.checked_add(tensor.bytes()?)?;
        let bytes = FILLER.get(tensor.start..end)?;
        fingerprint.update(&bytes[..bytes.len().min(64)]);
        checksum.update(bytes);
    }
    let trailer = [fingerprint, checksum].map(|sum| sum.finalize().to_le_bytes());
    Some([&FILLER[..end], trailer.as_flattened()].concat())
}

/// The sections of a sound plan, as an input has them.
fn unseal(file: &[u8]) -> Vec<Vec<u8>> {
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &it| sum << 8 | usize::from(it));
    let mut rest = &file[16..];
    let section = |_| {
        let (head, len) = (&rest[..HEAD_BYTES], number(&rest[HEAD_BYTES..16]));
        let section = [MARK, head, &rest[16..][..len]].concat();
        rest = &rest[16 + len + 4..];
        section
    };
    (0..number(&file[12..16])).map(section).collect()
}

pub fn seeds(models: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let folder = temporary_folder();
    let output = folder.path().join("plan");
    let seed = |(settings, path): (u8, &PathBuf)| {
        let gguf = Gguf::open(path).expect("a test model");
        let mut model = Compiled::new(gguf, true).expect("a test model");
        drop_vocabulary(std::sync::Arc::make_mut(&mut model.metadata));
        let lanes = [None, Some(16), None, Some(8), Some(32)][usize::from(settings) % 5];
        let packing = lanes.map(|lanes| Packing { lanes, threads: 1 });
        plan::write(&model, packing, &output).expect("a test model");
        let mut sections = unseal(&std::fs::read(&output).expect("the plan"));
        match settings % 7 {
            // Without its fused graph, the portable one is what runs.
            0 | 3 => sections.retain(|it| !it[MARK.len()..].starts_with(b"TRGT")),
            1 => sections.push([MARK, DAMAGE, &[0; 4], b"KILN"].concat()),
            _ => {}
        }
        (settings, sections.concat())
    };
    (0..=u8::MAX).cycle().zip(models).map(seed).collect()
}
