//! Runs a projector's towers, which are loaded only when a file first needs them.

use std::collections::HashMap;
use std::sync::Arc;

use kiln_backend::{Backend, Capacity, Footprint};
use kiln_base::media::MediaKind;
use kiln_base::{Cause, Error, Result};
use kiln_ir::{Bounds, OutputSet, PAGE, Step};

use super::item::{PromptFile, Rows};
use super::prompt::PromptMedia;
use crate::models::projectors::{Projector, Tower};
use crate::runtime::DeviceSet;

/// The memory fit leaves room for a pass of at most this many patches, a picture of 4 megapixels. A
/// larger one that the GPU then has no room for runs on the CPU.
const RESERVED_PATCHES: usize = 1 << 14;

pub struct Encoder {
    projector: Arc<Projector>,
    devices: Arc<DeviceSet>,
    loaded: HashMap<MediaKind, Box<dyn Backend>>,
}

impl Encoder {
    pub fn new(projector: Arc<Projector>, devices: Arc<DeviceSet>) -> Self {
        Self {
            projector,
            devices,
            loaded: HashMap::new(),
        }
    }

    /// Estimates the bytes that a projector takes once it is in use.
    pub fn memory(projector: &Projector) -> usize {
        let bytes = |tower: &Tower| {
            let capacity = capacity(tower, tower.largest_pass().min(RESERVED_PATCHES));
            let inputs = tower
                .program
                .graph
                .float_inputs()
                .map(|input| 4 * input.width);
            let inputs = inputs.sum::<usize>() * capacity.step.tokens;
            Footprint::at(&tower.program, &capacity)
                .total()
                .saturating_add(inputs)
        };
        projector
            .towers
            .iter()
            .map(bytes)
            .fold(0, usize::saturating_add)
    }

    /// Encodes all of a prompt's files.
    pub fn encode(&mut self, media: &PromptMedia) -> Result<()> {
        while let Some(file) = media.unencoded(0) {
            self.advance(file)?;
        }
        Ok(())
    }

    /// Runs the next pass of a file: one tile, say.
    pub(crate) fn advance(&mut self, PromptFile { item, bytes }: &PromptFile) -> Result<()> {
        let (projector, kind) = (self.projector.clone(), item.kind);
        let tower = projector.tower(kind).ok_or(Cause::NoProjector { kind })?;
        let graph = &tower.program.graph;
        let blank = |tokens| Step {
            wanted: OutputSet::all(graph.outputs().len()),
            ..Step::first(vec![0; tokens], 0, graph.cache_groups().len())
        };
        let decode = || tower.process(bytes, &|_| Ok(()));
        item.advance(decode, |pass| {
            let mut step = pass(&blank);
            step.floats
                .retain(|rows| graph.float_inputs().any(|it| it.name == rows.input));
            projector.gguf().check_unchanged()?;
            let backend = self.with_room(tower, step.tokens.len())?;
            backend.submit(&backend.limits().check(step)?)?;
            let outputs = graph.outputs().iter().zip(backend.wait()?.0);
            let rows: Rows = outputs
                .map(|(it, (_, rows))| (it.name.clone(), rows.rows().into()))
                .collect();
            projector.gguf().check_unchanged()?;
            // One NaN in the KV cache would spoil every later token.
            match rows
                .iter()
                .flat_map(|(_, numbers)| numbers)
                .all(|x| x.is_finite())
            {
                true => Ok(rows),
                false => Err(Error::Corrupt(
                    "the projector's result is not finite".into(),
                )),
            }
        })
    }

    /// Loads a tower, or loads it again with room for a larger pass.
    fn with_room(&mut self, tower: &Tower, tokens: usize) -> Result<&mut dyn Backend> {
        let kind = tower.kind();
        if (self.loaded.get(&kind)).is_none_or(|it| it.limits().bounds.tokens < tokens) {
            let room = tokens
                .next_power_of_two()
                .min(tower.largest_pass())
                .max(tokens);
            tracing::debug!(room, "loading a projector for {}", kind.plural());
            // The old one stays until then, so that the two share their weights.
            let weights = self.projector.weights(tower)?;
            let backend =
                (self.devices).load_tower(&tower.program, &weights, &capacity(tower, room))?;
            self.loaded.insert(kind, backend);
        }
        Ok(&mut **self.loaded.get_mut(&kind).expect("it has just been loaded"))
    }
}

/// Room for one pass of `tokens`, each of which has a page in every cache, whatever its window.
fn capacity(tower: &Tower, tokens: usize) -> Capacity {
    let outputs = tokens.div_ceil(tower.tokens_per_output());
    Capacity {
        pages: vec![tokens.div_ceil(PAGE); tower.program.graph.cache_groups().len()],
        ..Capacity::for_one(&tower.program, Bounds { tokens, outputs }, tokens)
    }
}
