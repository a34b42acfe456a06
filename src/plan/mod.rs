//! The plan file: a compiled model, whose weights stay in its GGUF. `docs/plans.md` has the format.
//!
//! A plan is untrusted. Its graphs go through the parser and the verifier, and it holds no code.

mod container;
mod manifest;

use std::path::Path;
use std::sync::Arc;

use kiln_ir::{Allocation, Graph};
use serde_json::{Value, json};

pub use manifest::fingerprint;

use crate::backend::{Program, Tuning};
use crate::compile::{self, Compiled};
use crate::error::{Error, Result};
use crate::files;
use crate::gguf::Metadata;
use container::{Section, Tag};
use manifest::Manifest;

pub use container::is_plan;

const METADATA: Tag = *b"META";
const GRAPH: Tag = *b"GRPH";
const WEIGHTS: Tag = *b"WGTS";
const OPTIONS: Tag = *b"OPTS";
/// The fused graph, its buffers and its tuning. Another version of Kiln makes them again.
const TARGET: Tag = *b"TRGT";

const TARGET_KEY: &str = concat!("kiln ", env!("CARGO_PKG_VERSION"));

pub struct Plan {
    pub model: Compiled,
    /// Whether the fused graph was for another version of Kiln.
    pub was_rebuilt: bool,
    manifest: Manifest,
}

pub fn write(model: &Compiled, path: &Path) -> Result<()> {
    let target = json!({
        "key": TARGET_KEY,
        "graph": model.program.graph.to_string(),
        "buffers": model.program.allocation.assignment(),
        "tuning": model.program.tuning.as_ref().map(|tuning| {
            json!({ "adapter": tuning.adapter, "schedules": tuning.schedules })
        }),
    });
    let (metadata, graph) = (model.metadata.encode(), model.portable.to_string());
    let weights = Manifest::new(&model.gguf, path)?.to_json().to_string();
    let (options, target) = (
        json!({ "fuse": model.fuse }).to_string(),
        target.to_string(),
    );
    let sections = [
        Section::required(METADATA, &metadata),
        Section::required(GRAPH, graph.as_bytes()),
        Section::required(WEIGHTS, weights.as_bytes()),
        Section::required(OPTIONS, options.as_bytes()),
        Section::skippable(TARGET, target.as_bytes()),
    ];
    files::write(path, &container::encode(&sections))
}

impl Plan {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = files::map(path)?;
        let known = [METADATA, GRAPH, WEIGHTS, OPTIONS, TARGET];
        let sections = container::decode(&bytes, &known, path)?;
        let find = |tag| sections.iter().find(|s| s.tag == tag).map(|s| s.payload);
        let section = |tag| find(tag).ok_or_else(|| damaged(path, "a section is missing"));
        let json = |bytes| serde_json::from_slice::<Value>(bytes).map_err(|e| damaged(path, e));

        let metadata = Metadata::decode(section(METADATA)?, path);
        let metadata = metadata.map_err(|_| damaged(path, "its metadata cannot be read"))?;
        let portable = std::str::from_utf8(section(GRAPH)?).map_err(|e| damaged(path, e))?;
        let portable: Graph = portable.parse().map_err(|e| damaged(path, e))?;
        let fuse = json(section(OPTIONS)?)?["fuse"] != false;
        let manifest = Manifest::from_json(&json(section(WEIGHTS)?)?);
        let manifest = manifest.ok_or_else(|| damaged(path, "it does not name its weights"))?;

        let target = find(TARGET).map(json).transpose()?;
        let target = target.filter(|target| target["key"] == TARGET_KEY);
        let program = match &target {
            Some(target) => read_target(target).map_err(|fault| damaged(path, fault))?,
            None => compile::schedule(&portable, fuse)?,
        };
        let model = Compiled {
            adapters: Vec::new(),
            metadata,
            gguf: Arc::new(manifest.find(path)?),
            portable,
            fuse,
            program,
        };
        (model.weights()).map_err(|_| damaged(path, "its graph does not fit its weights"))?;
        Ok(Self {
            model,
            was_rebuilt: target.is_none(),
            manifest,
        })
    }

    /// Reads all the weights, where opening reads only samples.
    pub fn verify(&self) -> Result<()> {
        self.manifest.verify(&self.model.gguf)
    }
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

fn damaged(path: &Path, fault: impl std::fmt::Display) -> Error {
    let path = path.display();
    Error::Plan(format!(
        "the plan {path} is damaged ({fault}); make it again with `kiln compile`"
    ))
}
