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

    /// Feeds the last `tokens` of a draft's history, and the last `states`, for its next guess.
    fn guess(
        runtime: &Runtime,
        head: HeadInfo,
        draft: &Draft,
        tokens: usize,
        states: &[f32],
    ) -> Self {
        let (job, start) = (draft.job, draft.history.len() - tokens);
        let states = &states[states.len() - tokens * head.width..];
        let mut feed = Self::new(runtime, job, start, &draft.history[start..], states);
        if !head.has_cache {
            // It writes nothing and attends as the model's last token did, but from the position of
            // the token after that.
            let next = job.tokens.len() - 1;
            (feed.start, feed.input.positions) = (next - 1, vec![job.media.position(next)]);
        }
        feed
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
    drafts: Vec<(&mut Draft, &mut SequenceState)>,
    time: &mut MovingAverageTime,
) -> Result<()> {
    let (slack, mut going) = (runtime.bounds().tokens / drafts.len() - 1, Vec::new());
    for (draft, sequence) in drafts {
        catch_up(runtime, draft.job, sequence, slack)?;
        let (len, unread) = (
            sequence.len(),
            sequence.unread_states().expect("there is a head"),
        );
        let tokens = match (head.has_cache, len - unread.start) {
            (true, behind) => behind + 1,
            // The sequence has just been restored, without a state or the last token's whole window.
            (false, 0) => continue,
            (false, _) => 1,
        };
        let first = HeadFeed::guess(runtime, head, draft, tokens, &unread.numbers);
        let end = if head.has_cache {
            len + draft.room
        } else {
            len
        };
        if runtime.reserve_at(sequence, first.start..end)? {
            going.push((draft, sequence, first));
        }
    }
    while !going.is_empty() {
        let (mut feeds, mut drafts) = (Vec::new(), Vec::new());
        for (draft, sequence, next) in &mut going {
            feeds.push(next.to(sequence, 1));
            drafts.push(&mut **draft);
        }
        let states = draft::extend(runtime, (&mut feeds, head.outputs), &mut drafts, time)?;
        for ((draft, sequence, next), state) in going.iter_mut().zip(states.chunks(head.width)) {
            sequence.read_states(sequence.len());
            *next = HeadFeed::guess(runtime, head, draft, 1, state);
        }
        going.retain(|(draft, ..)| draft.room > 0);
    }
    Ok(())
}
