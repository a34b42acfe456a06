//! Guesses a job's next tokens, so that one step can check several.
//!
//! Nothing here affects the text: see [`Job::advance`]. It only decides how much to guess.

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
    /// Guess that the text goes on as it did the last time it ended like this.
    pub lookup: bool,
    /// The longest draft.
    pub most: usize,
    /// The shortest, even where it does not pay.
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

    /// Guesses at most `most` tokens. Looking up is free, so it goes first.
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

    /// After the step that checked the last proposal, of `drafted` tokens.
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
