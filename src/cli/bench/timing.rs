//! Times real steps on random tokens.

use std::time::Instant;

use kiln_backend::Counters;
use kiln_base::Result;
use kiln_engine::runtime::{Feed, Runtime, SequenceState, Wanted};

/// The top-k of the default sampler. A GPU reads back no more logits than that.
const TOP_K: usize = 40;

#[derive(Clone, Copy)]
pub struct Test {
    pub name: &'static str,
    pub sequences: usize,
    /// Each sequence is fed `count` tokens, `calls` times.
    pub calls: usize,
    pub count: usize,
    /// The drafted tokens that follow those, and are all rejected.
    pub draft: usize,
}

impl Test {
    pub fn tokens(self) -> usize {
        self.sequences * self.calls * self.count
    }
}

pub struct Bench {
    pub runtime: Runtime,
    pub rng: fastrand::Rng,
}

/// One timed run.
pub struct Sample {
    pub tokens_per_second: f64,
    /// The GPU's counters before and after the run.
    pub counters: Option<(Counters, Counters)>,
}

impl Bench {
    /// Feeds each sequence `count` random tokens, and waits for the top k of the last one's logits.
    /// So it does for `draft` more in the same step, which it then takes back.
    fn feed(&mut self, sequences: &mut [SequenceState], count: usize, draft: usize) -> Result<()> {
        let vocabulary = self.runtime.vocabulary() as u32;
        let bounds = self.runtime.bounds();
        for together in sequences.chunks_mut(bounds.outputs.min(bounds.tokens)) {
            let chunk = bounds.tokens / together.len();
            for done in (0..count).step_by(chunk) {
                let len = chunk.min(count - done) + draft;
                let random = (0..len * together.len()).map(|_| self.rng.u32(..vocabulary));
                let tokens: Vec<_> = random.collect();
                let feed = |(sequence, tokens)| Feed {
                    marks: 0..draft,
                    ..Feed::new(sequence, tokens, usize::from(done + len >= count) + draft)
                };
                let mut feeds: Vec<_> = together
                    .iter_mut()
                    .zip(tokens.chunks(len))
                    .map(feed)
                    .collect();
                let wanted = Wanted {
                    top_k: Some(TOP_K),
                    ..Wanted::default()
                };
                self.runtime.submit(&mut feeds, wanted)?;
                self.runtime.wait()?;
                for sequence in together.iter_mut() {
                    self.runtime.rewind(sequence, sequence.len() - draft);
                }
            }
        }
        Ok(())
    }

    /// Times a test, after `depth` tokens that are not timed.
    pub fn sample(&mut self, depth: usize, test: Test) -> Result<Sample> {
        let sequences = (0..test.sequences).map(|_| self.runtime.begin());
        let mut sequences = sequences.collect::<Result<Vec<_>>>()?;
        self.feed(&mut sequences, depth, 0)?;
        self.runtime.take_timings();
        let (before, started) = (self.runtime.counters(), Instant::now());
        (0..test.calls).try_for_each(|_| self.feed(&mut sequences, test.count, test.draft))?;
        let tokens_per_second = test.tokens() as f64 / started.elapsed().as_secs_f64();
        sequences
            .into_iter()
            .for_each(|sequence| self.runtime.end(sequence));
        let counters = before.zip(self.runtime.counters());
        Ok(Sample {
            tokens_per_second,
            counters,
        })
    }
}

/// The mean speed and its sample standard deviation.
pub fn statistics(samples: &[Sample]) -> (f64, f64) {
    let (speeds, count) = (
        samples.iter().map(|s| s.tokens_per_second),
        samples.len() as f64,
    );
    let mean = speeds.clone().sum::<f64>() / count;
    let squares: f64 = speeds.map(|speed| (speed - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0).max(1.0)).sqrt())
}
