//! The scores of one step, fetched no further than the samplers need them.

use kiln_backend::{Scored, Scores};
use kiln_base::{Error, Result};
use kiln_text::sample::{Choice, Logits, Sampler};

use crate::runtime::{Feed, Runtime};

pub struct Rows<'a> {
    count: usize,
    /// The best few of each row, if the backend has picked them.
    best: Vec<Scored>,
    whole: &'a [f32],
    /// Has the whole rows, until they are fetched.
    runtime: Option<&'a mut Runtime>,
}

impl<'a> Rows<'a> {
    /// Runs a step for samplers that need the `best` few of each row, or else all of it.
    pub fn step(runtime: &'a mut Runtime, feeds: &mut [Feed], best: Option<usize>) -> Result<Self> {
        let mut rows = Self {
            count: feeds.iter().map(|feed| feed.outputs).sum(),
            best: Vec::new(),
            whole: &[],
            runtime: None,
        };
        match best {
            Some(best) if rows.count > 0 => {
                if let Scores::Best(best) = runtime.step_best(feeds, best)? {
                    rows.best = best.to_vec();
                }
                rows.runtime = Some(runtime);
            }
            _ => rows.whole = runtime.step(feeds)?,
        }
        Ok(rows)
    }

    pub fn sample(
        &mut self,
        row: usize,
        sampler: &mut Sampler,
        history: &[u32],
        position: usize,
    ) -> Result<Choice> {
        let width = self.best.len() / self.count;
        let best = Logits::TopK(bytemuck::cast_slice(&self.best[row * width..][..width]));
        if width > 0
            && let Some(choice) = sampler.sample(best, history, position)?
        {
            return Ok(choice);
        }
        if let Some(runtime) = self.runtime.take() {
            self.whole = runtime.rows()?;
        }
        let width = self.whole.len() / self.count;
        if width == 0 {
            // Fetching them failed for an earlier row.
            return Err(Error::Device(
                "the device gave no scores; send the request again".into(),
            ));
        }
        let all = Logits::All(&self.whole[row * width..][..width]);
        let none = || Error::Input("no token can follow; loosen the grammar or the biases".into());
        sampler.sample(all, history, position)?.ok_or_else(none)
    }
}
