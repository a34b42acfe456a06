//! The plan file: a compiled model, with or without its weights. `docs/plans.md` has the format.
//!
//! A plan is untrusted. Its graphs go through the parser and the verifier, and it holds no code.

mod attachments;
mod container;
mod faults;
mod layouts;
mod manifest;
mod pack;
mod projector;

use std::path::Path;
use std::sync::Arc;

use kiln_backend::{Program, Tuning, Weights};
use kiln_base::progress::Progress;
use kiln_base::{Result, files};
use kiln_formats::gguf::{Gguf, Metadata};
use kiln_ir::{Allocation, Graph};
use serde_json::{Value, json};

use crate::compile::{self, Compiled, Overrides};
use crate::models::projectors::Projector;
use container::{Section, Tag};
use faults::damaged;
use manifest::Manifest;

pub use attachments::Attachments;
pub use container::is_plan;
pub use manifest::fingerprint;
pub use pack::Packing;
pub use projector::open_projector;

const METADATA: Tag = *b"META";
const GRAPH: Tag = *b"GRPH";
const WEIGHTS: Tag = *b"WGTS";
/// A packed plan, whose weights follow the sections, has this in place of [`WEIGHTS`].
const PACKED: Tag = *b"PACK";
const OPTIONS: Tag = *b"OPTS";
/// The fused graph, its buffers and its tuning. Another version of Kiln makes them again.
const TARGET: Tag = *b"TRGT";
/// Only the plan of a named model has [`Attachments`].
const SETTINGS: Tag = *b"SETS";
/// A Kiln that skips this still runs the model on text.
const PROJECTOR: Tag = *b"PROJ";
const KNOWN: [Tag; 8] = [
    METADATA, GRAPH, WEIGHTS, PACKED, OPTIONS, TARGET, SETTINGS, PROJECTOR,
];

const TARGET_KEY: &str = concat!("kiln ", env!("CARGO_PKG_VERSION"));

pub struct Plan {
    pub model: Compiled,
    /// Whether the fused graph was for another version of Kiln.
    pub was_rebuilt: bool,
    weights: WeightSource,
}

enum WeightSource {
    Gguf(Manifest),
    Packed { checksum: u32 },
}

/// Compiles the model in a GGUF file, or opens a plan.
pub fn compile_or_open(
    path: &Path,
    fuse: bool,
    overrides: &Overrides,
    progress: &dyn Progress,
) -> Result<Compiled> {
    if !is_plan(path) {
        let mut gguf = Gguf::open(path)?;
        if overrides.is_empty() {
            return Compiled::new(gguf, fuse);
        }
        let metadata = std::mem::take(&mut gguf.metadata);
        return overrides.compile(&metadata, gguf.into(), fuse, progress);
    }
    let Plan {
        mut model,
        was_rebuilt,
        ..
    } = Plan::open(path)?;
    if !overrides.is_empty() {
        let tuning = model.program.tuning;
        model = overrides.compile(&model.metadata, model.gguf, model.fuse && fuse, progress)?;
        model.program.tuning = tuning;
    } else if model.fuse && !fuse {
        model = Compiled { fuse, ..model }.rescheduled()?;
    } else if was_rebuilt {
        progress.notice(
            "The plan is from another version of Kiln, so its kernels were scheduled again.",
        );
    }
    Ok(model)
}

pub fn write(model: &Compiled, packing: Option<Packing>, path: &Path) -> Result<()> {
    write_with(model, None, None, packing, path)
}

pub fn write_with(
    model: &Compiled,
    attachments: Option<&Attachments>,
    projector: Option<&Projector>,
    packing: Option<Packing>,
    path: &Path,
) -> Result<()> {
    let target = write_target(&model.program);
    let projector = projector
        .map(|it| projector::write(it, packing.is_some(), path))
        .transpose()?;
    let (metadata, graph) = (model.metadata.encode(), model.portable.to_string());
    let packer =
        packing.map(|packing| pack::PackWriter::new(&model.gguf, &model.portable, packing));
    let (weights_tag, weights) = match &packer {
        Some(packer) => (PACKED, packer.table()),
        None => (WEIGHTS, Manifest::new(&model.gguf, path)?.to_json()),
    };
    let weights = weights.to_string();
    let (options, target) = (
        json!({ "fuse": model.fuse }).to_string(),
        target.to_string(),
    );
    let attachments = attachments.map(|it| it.write(path)).transpose()?;
    let mut sections = vec![
        Section::required(METADATA, &metadata),
        Section::required(GRAPH, graph.as_bytes()),
        Section::required(weights_tag, weights.as_bytes()),
        Section::required(OPTIONS, options.as_bytes()),
        Section::skippable(TARGET, target.as_bytes()),
    ];
    sections.extend((attachments.iter()).map(|it| Section::required(SETTINGS, it.as_bytes())));
    sections.extend((projector.iter()).map(|it| Section::skippable(PROJECTOR, it.as_bytes())));
    let sections = container::encode(&sections);
    match packer {
        Some(packer) => packer.write(&sections, path),
        None => files::write(path, &sections),
    }
}

impl Plan {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = files::map(path)?;
        let (version, sections, end) = container::decode(&bytes, &KNOWN, path)?;
        let find = |tag| sections.iter().find(|s| s.tag == tag).map(|s| s.payload);
        let section = |tag| find(tag).ok_or_else(|| damaged(path, "a section is missing"));
        let json = |bytes| serde_json::from_slice::<Value>(bytes).map_err(|e| damaged(path, e));

        let metadata = Metadata::decode(section(METADATA)?, path);
        let metadata = metadata.map_err(|_| damaged(path, "its metadata cannot be read"))?;
        let portable = std::str::from_utf8(section(GRAPH)?).map_err(|e| damaged(path, e))?;
        let portable: Graph = portable.parse().map_err(|e| damaged(path, e))?;
        let fuse = json(section(OPTIONS)?)?["fuse"] != false;
        let target = find(TARGET).map(json).transpose()?;
        let target = target.filter(|target| target["key"] == TARGET_KEY);
        let program = target.as_ref().map(read_target).transpose();
        let program = program.map_err(|fault| damaged(path, fault))?;

        let (gguf, weights) = if let Some(table) = find(PACKED) {
            let (gguf, checksum) = pack::read(&json(table)?, bytes, end, path)?;
            (gguf, WeightSource::Packed { checksum })
        } else if end < bytes.len() {
            return Err(damaged(path, "something follows its last section"));
        } else {
            let manifest = Manifest::from_json(&json(section(WEIGHTS)?)?);
            let manifest = manifest.ok_or_else(|| damaged(path, "it does not name its weights"))?;
            (
                manifest.find_with(path, Gguf::open)?,
                WeightSource::Gguf(manifest),
            )
        };
        let gguf = Arc::new(gguf);
        for graph in [&portable]
            .into_iter()
            .chain(program.as_ref().map(|it| &it.graph))
        {
            let weights = Weights::new(gguf.clone(), graph);
            weights.map_err(|_| damaged(path, "its graph does not fit its weights"))?;
        }
        let model = match version {
            1 => migrate_version_1(metadata, gguf, fuse, program)?,
            _ => Compiled::from_portable(metadata, gguf, portable, fuse, program)?,
        };
        Ok(Self {
            model,
            was_rebuilt: target.is_none(),
            weights,
        })
    }

    /// Checks all the weights against their checksum, whereas opening checks only samples.
    pub fn verify(&self) -> Result<()> {
        let gguf = &self.model.gguf;
        match &self.weights {
            WeightSource::Gguf(manifest) => manifest.verify(gguf),
            WeightSource::Packed { checksum } if *checksum == manifest::checksum(gguf) => Ok(()),
            WeightSource::Packed { .. } => Err(pack::changed(gguf.path())),
        }
    }
}

/// The graphs of version 1 say nothing of layers, and have one unnamed output. They were lowered
/// from the metadata and the tensors that the plan still has, so this lowers those again. The
/// tuning names kernels by their shapes, and still holds.
fn migrate_version_1(
    metadata: Metadata,
    gguf: Arc<Gguf>,
    fuse: bool,
    old: Option<Program>,
) -> Result<Compiled> {
    let portable = compile::lower_portable(&metadata, &gguf)?;
    let mut model = Compiled::from_portable(metadata, gguf, portable, fuse, None)?;
    model.program.tuning = old.and_then(|old| old.tuning);
    Ok(model)
}

fn write_target(program: &Program) -> Value {
    json!({
        "key": TARGET_KEY,
        "graph": program.graph.to_string(),
        "buffers": program.allocation.assignment(),
        "tuning": program.tuning.as_ref().map(|tuning| {
            json!({ "adapter": tuning.adapter, "schedules": tuning.schedules })
        }),
    })
}

fn read_target(target: &Value) -> Result<Program, Box<dyn std::error::Error>> {
    let graph: Graph = target["graph"].as_str().ok_or("no fused graph")?.parse()?;
    let buffers: Vec<usize> = serde_json::from_value(target["buffers"].clone())?;
    let allocation = Allocation::from_assignment(&graph, &buffers)?;
    let mut program = Program::allocated(graph, allocation);
    if let Some(adapter) = target["tuning"]["adapter"].as_str() {
        program.tuning = Some(Tuning {
            adapter: adapter.into(),
            schedules: serde_json::from_value(target["tuning"]["schedules"].clone())?,
        });
    }
    Ok(program)
}
