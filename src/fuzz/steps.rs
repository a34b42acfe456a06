//! Loads whatever a parser has accepted onto the CPU, and runs a few steps of two sequences.

use kiln_backend::{CacheType, CacheTypes};
use kiln_base::Result;
use kiln_cpu::{CpuDevice, CpuOptions, InstructionSet};
use kiln_engine::compile::Compiled;
use kiln_engine::runtime::{Feed, GraphLimits, Runtime, Sizes};
use kiln_ir::{Bounds, PAGE};

use super::Reached;

/// A short graph can ask for any amount of honest work, which would only look like a hang.
const MOST_BYTES: usize = 32 << 20;
/// The settings that make the first prompt cross a page.
const LONG: u8 = 0b0111_0000;

pub fn sizes(settings: u8, context: usize) -> Sizes {
    let cache = CacheType::ALL[usize::from(settings & 3) % CacheType::ALL.len()];
    Sizes {
        context: Some(context),
        longest: None,
        step: Bounds {
            tokens: 2 * PAGE,
            outputs: 2,
        },
        sequences: 2,
        pool: None,
        caps_context: false,
        cache_types: CacheTypes {
            keys: cache,
            values: cache,
        },
    }
}

pub fn load(settings: u8, model: &Compiled, sizes: &Sizes) -> Result<Runtime> {
    let tiers = InstructionSet::available();
    let options = CpuOptions {
        tier: tiers[usize::from(settings >> 3) % tiers.len()],
        may_copy: settings & 4 == 0,
        ..CpuOptions::with_threads(1)
    };
    Runtime::load_with(model, sizes, |program, weights, capacity| {
        Ok(Box::new(
            CpuDevice::new(options).load(program, weights, capacity)?,
        ))
    })
}

pub fn run(settings: u8, model: &Compiled, reached: &mut Reached) -> Result<()> {
    let limits = GraphLimits::of(&model.program.graph);
    let sizes = sizes(settings, limits.positions.min(2 * PAGE));
    if sizes.memory(model).total() > MOST_BYTES {
        return Ok(());
    }
    let mut runtime = load(settings, model, &sizes)?;
    let mut sequences = [runtime.begin()?, runtime.begin()?];
    let tokens = Vec::from_iter((1..=2 * PAGE).map(|at| (at * 37 % limits.vocabulary) as u32));
    let prompt = if settings & LONG == LONG { PAGE + 1 } else { 4 };
    for counts in [&[prompt, 1][..], &[1]] {
        let feeds = sequences.iter_mut().zip(counts);
        let mut feeds =
            Vec::from_iter(feeds.map(|(sequence, &count)| {
                Feed::new(sequence, &tokens[sequence.len()..][..count], 1)
            }));
        runtime.submit(&mut feeds, Default::default())?;
        assert_eq!(
            runtime.wait()?.first().rows().len(),
            counts.len() * limits.width
        );
        *reached = Reached::Used;
    }
    Ok(())
}
