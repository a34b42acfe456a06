//! Speculative decoding: drafts a job's next tokens, so that one step can verify several.
//!
//! Nothing here affects the text: see [`Job::advance`]. It only decides how much to draft.

mod acceptance;
mod drafter;
mod lookup;

use std::time::Duration;

use kiln_base::Result;

use super::job::Job;
use acceptance::Costs;
use lookup::Lookup;

pub use drafter::{Drafter, check_vocabulary};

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

pub struct Speculator {
    most: usize,
    lookup: Option<Lookup>,
    drafter: Option<Drafter>,
    costs: Costs,
}

impl Speculator {
    pub fn new(settings: Speculation, drafter: Option<Drafter>) -> Self {
        Self {
            most: settings.most,
            lookup: settings.lookup.then(Lookup::new),
            drafter,
            costs: Costs::new(settings.least),
        }
    }

    /// Whether proposing may run a model.
    pub fn is_slow(&self) -> bool {
        self.drafter.is_some()
    }

    /// Drafts at most `most` tokens. Prompt lookup is free, so it is tried before the draft model.
    pub fn propose(&mut self, job: &Job, most: usize) -> Result<Vec<u32>> {
        // The step gives one token more than it accepts.
        let most = most.min(self.most).min(job.room().saturating_sub(1));
        let lookup = self.lookup.as_mut();
        let found = lookup.map(|lookup| lookup.propose(&job.tokens, most, &self.costs));
        match (found.unwrap_or_default(), &mut self.drafter) {
            (found, Some(drafter)) if found.is_empty() => drafter.propose(job, most, &self.costs),
            (found, _) => Ok(found),
        }
    }

    /// Updates the estimates after the step that verified the last proposal, of `drafted` tokens.
    pub fn learn(&mut self, sampled: &[u32], drafted: usize, time: Duration) {
        self.costs.learn(drafted, time);
        if let Some(lookup) = &mut self.lookup {
            lookup.learn(sampled);
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.learn(sampled);
        }
    }
}
