//! Drafts with the model's own head, and keeps that head's KV cache up to date.

use kiln_base::Result;
use kiln_ir::FloatRows;

use super::acceptance::MovingAverageTime;
use super::draft::{self, Draft};
use crate::job::Job;
use crate::media::MediaFeed;
use crate::models::DRAFT_STATE;
use crate::runtime::{Feed, HeadInfo, Runtime, SequenceState, Wanted};

/// The head's next tokens of one sequence.
struct HeadFeed {
    start: usize,
    input: MediaFeed,
}

impl HeadFeed {
    /// `states` has the state before each of `tokens`, which are the job's from `start` on.
    fn new(runtime: &Runtime, job: &Job, start: usize, tokens: &[u32], states: &[f32]) -> Self {
        let mut input = job.feed(tokens, start, runtime);
        input.floats.push(FloatRows {
            input: DRAFT_STATE.into(),
            tokens: 0..tokens.len(),
            numbers: states.into(),
        });
        Self { start, input }
    }

    /// The tokens that the head has not read, and the one that the model has yet to.
    fn first(runtime: &Runtime, job: &Job, sequence: &SequenceState, head: HeadInfo) -> Self {
        let unread = sequence.unread_states().expect("the model has a head");
        let start = if head.has_cache {
            unread.start
        } else {
            sequence.len()
        };
        let states = &unread.numbers[(start - unread.start) * head.width..];
        Self::new(runtime, job, start, &job.tokens[start..], states)
    }

    fn to<'a>(&'a self, sequence: &'a mut SequenceState, outputs: usize) -> Feed<'a> {
        Feed {
            start: self.start,
            spans: &[],
            ..self.input.to(sequence, outputs)
        }
    }
}

/// Lets the head read all the sequence's tokens, if it has a cache and is more than `slack` behind.
/// With no logits wanted, that computes only its keys and values.
pub fn catch_up(
    runtime: &mut Runtime,
    job: &Job,
    sequence: &mut SequenceState,
    slack: usize,
) -> Result<()> {
    let Some(head) = runtime.head().filter(|head| head.has_cache) else {
        return Ok(());
    };
    while let Some(unread) = sequence.unread_states()
        && unread.start + slack < sequence.len()
    {
        let end = (unread.start + runtime.bounds().tokens).min(sequence.len());
        let tokens = &job.tokens[unread.start..end];
        let states = &unread.numbers[..tokens.len() * head.width];
        let feed = HeadFeed::new(runtime, job, unread.start, tokens, states);
        let wanted = Wanted {
            outputs: head.outputs,
            top_k: None,
        };
        runtime.submit(&mut [feed.to(sequence, 0)], wanted)?;
        runtime.wait()?;
        sequence.read_states(end);
    }
    Ok(())
}

/// Writes each draft, from its sequence. That has all of the job's tokens but the last.
pub(super) fn write(
    runtime: &mut Runtime,
    head: HeadInfo,
    mut drafts: Vec<(&mut Draft, &mut SequenceState)>,
    time: &mut MovingAverageTime,
) -> Result<()> {
    let (slack, mut next) = (runtime.bounds().tokens / drafts.len() - 1, Vec::new());
    for (draft, sequence) in &mut drafts {
        catch_up(runtime, draft.job, sequence, slack)?;
        let len = sequence.len();
        // A head without a cache attends as the model's last token did, and writes nothing.
        let places = match head.has_cache {
            true => len..len + draft.room,
            false => len - 1..len,
        };
        if !runtime.reserve_at(sequence, places)? {
            draft.room = 0;
        }
        next.push(HeadFeed::first(runtime, draft.job, sequence, head));
    }
    let mut going = Vec::from_iter(drafts.into_iter().zip(next));
    loop {
        going.retain(|((draft, _), _)| draft.room > 0);
        if going.is_empty() {
            return Ok(());
        }
        let (mut feeds, mut drafts) = (Vec::new(), Vec::new());
        for ((draft, sequence), next) in &mut going {
            if !head.has_cache {
                // All its guesses are made at the position of the job's last token.
                next.start = sequence.len() - 1;
                next.input.positions = vec![draft.job.media.position(sequence.len())];
            }
            feeds.push(next.to(sequence, 1));
            drafts.push(&mut **draft);
        }
        let states = draft::extend(runtime, (&mut feeds, head.outputs), &mut drafts, time)?;
        for (((draft, sequence), next), state) in going.iter_mut().zip(states.chunks(head.width)) {
            sequence.read_states(sequence.len());
            let last = draft.history.len() - 1;
            *next = HeadFeed::new(runtime, draft.job, last, &draft.history[last..], state);
        }
    }
}
