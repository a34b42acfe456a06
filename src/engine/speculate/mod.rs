//! Speculative decoding: drafts a job's next tokens, so that one step can verify several.
//!
//! Nothing here affects the text: see [`Job::advance`]. It only decides how much to draft.

mod acceptance;
mod draft;
mod drafter;
mod head;
mod lookup;

use std::time::Duration;

use kiln_base::Result;

use crate::job::Job;
use crate::runtime::{Runtime, SequenceState};
use acceptance::{AcceptanceRate, Costs, MovingAverageTime, verdicts};
use draft::Draft;
use lookup::{Lookup, MatchRates};

pub use drafter::{Drafter, check_vocabulary};
pub use head::catch_up;

/// A larger batch leaves no arithmetic to spare.
pub const MOST_REPLIES: usize = 8;

const PRIOR_ACCEPTANCE_RATE: f64 = 0.65;
/// The first places in a draft have acceptance rates of their own, since a head's falls quickly.
const RATED_PLACES: usize = 3;
/// While a model's drafts do not pay, a short one finds out whether that has changed: after this
/// many steps, and then ever more rarely.
const PROBE_INTERVALS: std::ops::RangeInclusive<usize> = 48..=384;
const PROBE_LEN: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    /// Whether to use prompt lookup, which drafts what followed the same tokens earlier in the
    /// context.
    pub lookup: bool,
    /// The longest draft.
    pub most: usize,
    /// The shortest draft, which is proposed even where it does not pay.
    pub least: usize,
}

impl Default for Speculation {
    fn default() -> Self {
        Self {
            lookup: false,
            most: 16,
            least: 0,
        }
    }
}

/// What speculation knows of one reply.
#[derive(Default)]
pub struct Guesses {
    lookup: Lookup,
    /// The last draft, if a model wrote it.
    written: Vec<u32>,
}

/// A reply whose next step feeds only its last token.
pub struct Reply<'a> {
    pub job: &'a Job,
    pub sequence: &'a mut SequenceState,
    pub guesses: &'a mut Guesses,
}

pub struct Speculator {
    settings: Speculation,
    match_rates: MatchRates,
    /// The draft model. Without one, the model's head writes drafts, if it has one.
    drafter: Option<Drafter>,
    /// How often a written token holds, by its place in the draft.
    acceptance_rates: [AcceptanceRate; RATED_PLACES],
    /// The time to write one token of each draft.
    writing: MovingAverageTime,
    steps_without: usize,
    probe_interval: usize,
    /// For steps of each number of replies.
    costs: Vec<Costs>,
}

impl Speculator {
    pub fn new(settings: Speculation, drafter: Option<Drafter>) -> Self {
        Self {
            settings,
            match_rates: MatchRates::new(),
            drafter,
            acceptance_rates: [AcceptanceRate::new(PRIOR_ACCEPTANCE_RATE); RATED_PLACES],
            writing: MovingAverageTime::default(),
            steps_without: 0,
            probe_interval: *PROBE_INTERVALS.start(),
            costs: Vec::from_iter((1..=MOST_REPLIES).map(|it| Costs::new(settings.least, it))),
        }
    }

    /// Whether proposing may run a model.
    pub fn is_slow(&self, runtime: &Runtime) -> bool {
        self.drafter.is_some() || runtime.head().is_some()
    }

    /// Returns a draft for each of up to [`MOST_REPLIES`], which one step can verify together.
    /// Prompt lookup is free, so it is tried before any model.
    pub fn propose(&mut self, runtime: &mut Runtime, replies: Vec<Reply>) -> Result<Vec<Vec<u32>>> {
        let count = replies.len();
        let spare = (runtime.bounds().outputs - count).min(runtime.spare_marks());
        let most = self.settings.most.min(spare / count);
        let len = match self.is_slow(runtime) {
            true => self.length_to_write(most, count),
            false => 0,
        };
        let (mut proposals, mut drafts) = (Vec::new(), Vec::new());
        for (index, reply) in replies.into_iter().enumerate() {
            let Reply {
                job,
                sequence,
                guesses,
            } = reply;
            // The step gives one token more than it accepts.
            let most = most.min(job.room().saturating_sub(1));
            let (rates, costs) = (&self.match_rates, &self.costs[count - 1]);
            let found = match self.settings.lookup {
                true => guesses.lookup.propose(&job.tokens, most, rates, costs),
                false => Vec::new(),
            };
            let room = if found.is_empty() { len.min(most) } else { 0 };
            guesses.written.clear();
            drafts.extend(Draft::new(job, room).map(|draft| (draft, sequence, guesses, index)));
            proposals.push(found);
        }
        let pairs = drafts.iter_mut().map(|it| (&mut it.0, &mut *it.1));
        match (&mut self.drafter, runtime.head()) {
            _ if pairs.len() == 0 => {}
            (Some(drafter), _) => {
                let mut drafts = Vec::from_iter(pairs.map(|(draft, _)| draft));
                drafter.write(&mut drafts, count == 1, &mut self.writing)?;
            }
            (None, Some(head)) => head::write(runtime, head, pairs.collect(), &mut self.writing)?,
            (None, None) => {}
        }
        for (draft, _, guesses, index) in drafts {
            (proposals[index], guesses.written) = (draft.tokens().into(), draft.tokens().into());
        }
        Ok(proposals)
    }

    fn length_to_write(&mut self, most: usize, replies: usize) -> usize {
        let chances = (0..most).map(|at| self.acceptance_rates[at.min(RATED_PLACES - 1)].get());
        let len = self.costs[replies - 1].best_length(chances, self.writing.0.unwrap_or(0.0));
        self.steps_without += 1;
        if len > 0 {
            (self.steps_without, self.probe_interval) = (0, *PROBE_INTERVALS.start());
        } else if self.steps_without > self.probe_interval {
            self.steps_without = 0;
            self.probe_interval = (2 * self.probe_interval).min(*PROBE_INTERVALS.end());
            return PROBE_LEN;
        }
        len
    }

    /// Learns from the tokens that a reply sampled in the step after [`Self::propose`].
    pub fn learn(&mut self, guesses: &mut Guesses, sampled: &[u32]) {
        guesses.lookup.learn(sampled, &mut self.match_rates);
        for (at, verdict) in verdicts(&guesses.written, sampled).enumerate() {
            self.acceptance_rates[at.min(RATED_PLACES - 1)].add(verdict, 1.0);
        }
    }

    /// Learns from the time of that step, in which all the replies together had `drafted` tokens.
    pub fn learn_cost(&mut self, replies: usize, drafted: usize, time: Duration) {
        self.costs[replies - 1].learn(drafted, time);
    }
}
