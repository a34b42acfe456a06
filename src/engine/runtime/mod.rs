//! Runs steps of a loaded program, and keeps track of each sequence's pages and slot.

mod device;
#[cfg(feature = "gpu")]
mod fit;
#[cfg_attr(not(feature = "gpu"), path = "no_gpus.rs")]
mod gpus;
mod host;
mod limits;
mod pages;
mod sequence;
mod snapshot;
#[cfg(feature = "gpu")]
mod split;
#[cfg(test)]
mod tests;

use kiln_backend::{
    Backend, Capacity, Counters, Footprint, Peak, Program, Scores, Timing, Weights,
};
use kiln_base::{Cause, Error, Result};
use kiln_ir::{Bounds, Op, PAGE, Step};

use crate::compile::Compiled;
use host::HostMemory;
use pages::PagePool;

pub use device::{Device, DeviceChoice, PlacementOptions};
pub use limits::{DEFAULT_BATCH, Limits, Sizes, default_context};
pub use sequence::Sequence;
pub use snapshot::{Exported, Origin, Pages, Snapshot};

pub struct Runtime {
    backend: Box<dyn Backend>,
    limits: Limits,
    context: usize,
    /// One for each cache group.
    pools: Vec<PagePool>,
    page_bytes: Vec<usize>,
    free_slots: Vec<usize>,
    host: HostMemory,
    /// The context is so long that the model rotates its keys by other angles.
    has_long_rope: bool,
    step: Step,
}

/// The next tokens of a sequence.
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// The results of this many of the last tokens are wanted.
    pub outputs: usize,
}

impl Runtime {
    pub fn load(model: &Compiled, device: &Device, sizes: &Sizes) -> Result<Self> {
        let has_room = |capacity: &Capacity| device.has_room(&model.program, capacity);
        let runtime = Self::load_within(model, sizes, has_room, |program, weights, capacity| {
            device.load(program, weights, capacity)
        })?;
        if let Some(warning) = runtime.backend.warning() {
            device.progress.warn(&warning);
        }
        Ok(runtime)
    }

    /// On a backend that the caller makes.
    pub fn load_with(
        model: &Compiled,
        sizes: &Sizes,
        load: impl Fn(&Program, &Weights, &Capacity) -> Result<Box<dyn Backend>>,
    ) -> Result<Self> {
        Self::load_within(model, sizes, |_| true, load)
    }

    fn load_within(
        model: &Compiled,
        sizes: &Sizes,
        has_room: impl Fn(&Capacity) -> bool,
        load: impl Fn(&Program, &Weights, &Capacity) -> Result<Box<dyn Backend>>,
    ) -> Result<Self> {
        /// Down to here, a context that nobody asked for gives way before weights leave the GPU.
        const KEPT_CONTEXT: usize = 4096;
        let (graph, weights) = (&model.program.graph, model.weights()?);
        let limits = Limits::of(graph);
        let mut capacity = sizes.capacity(model, sizes.context(model, &limits)?);
        while capacity.context / 2 >= KEPT_CONTEXT
            && sizes.can_shrink(capacity.context)
            && !has_room(&capacity)
        {
            capacity = sizes.capacity(model, capacity.context / 2);
        }
        let backend = loop {
            match load(&model.program, &weights, &capacity) {
                // It also shrinks if a device had less memory than it said.
                Err(error)
                    if error.kind() == kiln_base::ErrorKind::Device
                        && sizes.can_shrink(capacity.context) =>
                {
                    capacity = sizes.capacity(model, capacity.context / 2);
                }
                loaded => break loaded?,
            }
        };
        let groups = graph.cache_groups().into_iter().zip(&capacity.pages);
        Ok(Self {
            backend,
            limits,
            context: capacity.context,
            pools: groups
                .map(|(window, &pages)| PagePool::new(window, pages))
                .collect(),
            page_bytes: Footprint::page_bytes(&model.program, capacity.cache_types),
            free_slots: (0..capacity.sequences).rev().collect(),
            host: HostMemory::default(),
            has_long_rope: graph.nodes().iter().any(|node| {
                matches!(&node.op, Op::Angles(op) if op.divisors_for(capacity.context) != op.divisors)
            }),
            step: Step::default(),
        })
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// The most tokens of a text whose every row is wanted.
    pub fn longest_text(&self) -> usize {
        match self.limits.is_bidirectional {
            true => self.context.min(self.bounds().outputs),
            false => self.context,
        }
    }

    pub fn vocabulary(&self) -> usize {
        self.limits.vocabulary
    }

    /// The numbers in each output's row.
    pub fn width(&self) -> usize {
        self.limits.width
    }

    pub fn bounds(&self) -> Bounds {
        self.backend.bounds()
    }

    pub fn counters(&self) -> Option<Counters> {
        self.backend.counters()
    }

    /// Measures each device's limits, and times every kernel from now on.
    pub fn start_profile(&mut self) -> Result<Vec<Peak>> {
        self.backend.start_profile()
    }

    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.backend.take_timings()
    }

    /// Whether `tokens` can follow `len` earlier ones.
    pub fn check(&self, len: usize, tokens: &[u32]) -> Result<()> {
        let is_continued = len > 0;
        let (len, context, vocabulary) = (len + tokens.len(), self.context, self.vocabulary());
        let fault = if tokens.is_empty() {
            "the prompt is empty; give some text".into()
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!(
                "the token id {token} is out of range; use ids from 0 to {}",
                vocabulary - 1
            )
        } else if len > context {
            let can_grow = context < self.limits.positions;
            return Err(Cause::PromptTooLong {
                tokens: len,
                context,
                input: None,
                can_grow,
            }
            .into());
        } else if self.limits.is_bidirectional && is_continued {
            "this model reads a text as a whole, and cannot continue one; give all of it at once"
                .into()
        } else {
            return Ok(());
        };
        Err(Error::Input(fault))
    }

    /// Runs one step for all of `feeds`, which together have to be within [`Self::bounds`].
    /// Returns the wanted rows in order. After an error, no sequence has advanced.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32]> {
        self.prepare(feeds)?;
        let rows = self.backend.run(&self.step)?;
        advance(feeds);
        Ok(rows)
    }

    /// The same when the `count` highest numbers of each row are enough.
    pub fn step_best(&mut self, feeds: &mut [Feed], count: usize) -> Result<Scores<'_>> {
        self.prepare(feeds)?;
        let scores = self.backend.run_best(&self.step, count)?;
        advance(feeds);
        Ok(scores)
    }

    /// The whole rows of the last step, however that was run.
    pub fn rows(&mut self) -> Result<&[f32]> {
        self.backend.rows()
    }

    fn prepare(&mut self, feeds: &mut [Feed]) -> Result<()> {
        for feed in feeds.iter_mut() {
            self.check(feed.sequence.len, feed.tokens)?;
            if !self.reserve(feed.sequence, feed.tokens.len())? {
                return Err(cache_is_full());
            }
        }
        let step = &mut self.step;
        step.tokens.clear();
        step.sequences.clear();
        step.outputs.clear();
        step.second_texts.clear();
        step.pages.clear();
        for Feed {
            sequence,
            tokens,
            outputs,
        } in feeds.iter_mut()
        {
            let rows = step.tokens.len()..step.tokens.len() + tokens.len();
            step.tokens.extend(*tokens);
            step.outputs
                .extend((rows.end - *outputs..rows.end).map(|row| row as u32));
            if let Some(start) = sequence.second_text {
                let first = rows.start + start.saturating_sub(sequence.len);
                step.second_texts.push(first..rows.end);
            }
            step.sequences.push(kiln_ir::Sequence {
                rows,
                position: sequence.len,
                slot: sequence.slot,
                tables: step.pages.len(),
            });
            let pages = (sequence.len + tokens.len()).div_ceil(PAGE);
            for table in &sequence.tables {
                step.pages.extend(&table.pages[..pages]);
            }
        }
        let (asked, bounds) = (step.bounds(), self.backend.bounds());
        assert!(asked.tokens <= bounds.tokens && asked.outputs <= bounds.outputs);
        Ok(())
    }

    /// Feeds any number of tokens, in as many steps as they need, and passes each wanted row on.
    pub fn feed(&mut self, feed: Feed, mut each: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let Feed {
            sequence,
            mut tokens,
            outputs,
        } = feed;
        self.check(sequence.len, tokens)?;
        let (bounds, width) = (self.bounds(), self.width());
        if self.limits.is_bidirectional
            && (tokens.len() > bounds.tokens || outputs > bounds.outputs)
        {
            return Err(Cause::StepTooSmall {
                tokens: tokens.len(),
            }
            .into());
        }
        while !tokens.is_empty() {
            let unwanted = tokens.len().saturating_sub(outputs);
            let len = tokens
                .len()
                .min(bounds.tokens)
                .min(unwanted + bounds.outputs);
            let chunk = Feed {
                sequence,
                tokens: &tokens[..len],
                outputs: len.saturating_sub(unwanted),
            };
            self.step(&mut [chunk])?
                .chunks_exact(width)
                .try_for_each(&mut each)?;
            tokens = &tokens[len..];
        }
        Ok(())
    }
}

fn cache_is_full() -> Error {
    Cause::CacheFull.into()
}

fn advance(feeds: &mut [Feed]) {
    for feed in feeds {
        feed.sequence.len += feed.tokens.len();
    }
}
