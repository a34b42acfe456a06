//! Drafts with a smaller model.

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, MetadataValue};
use kiln_ir::OutputSet;

use super::acceptance::MovingAverageTime;
use super::draft::{self, Draft};
use crate::media::is_media;
use crate::prefix_cache::common_prefix;
use crate::runtime::{Feed, Runtime, SequenceState};

pub struct Drafter {
    runtime: Runtime,
    /// One for each reply that can speculate at once.
    readers: Vec<Reader>,
}

struct Reader {
    sequence: SequenceState,
    /// What `sequence` has been fed, and then what it is to be fed next.
    text: Vec<u32>,
}

impl Drafter {
    pub fn new(mut runtime: Runtime, replies: usize) -> Result<Self> {
        let reader = |_| {
            let (sequence, text) = (runtime.begin()?, Vec::new());
            Ok(Reader { sequence, text })
        };
        let readers = (0..replies).map(reader).collect::<Result<_>>()?;
        Ok(Self { runtime, readers })
    }

    /// `is_alone` says that no other reply waits while a long text is read.
    pub(super) fn write(
        &mut self,
        drafts: &mut [&mut Draft],
        is_alone: bool,
        time: &mut MovingAverageTime,
    ) -> Result<()> {
        for (index, draft) in drafts.iter().enumerate() {
            self.assign(index, draft);
        }
        let count = drafts.len();
        for (index, draft) in drafts.iter_mut().enumerate() {
            if !self.catch_up(index, count, draft, is_alone)? {
                draft.room = 0;
            }
        }
        while drafts.iter().any(|draft| draft.room > 0) {
            let (mut feeds, mut going) = (Vec::new(), Vec::new());
            for (Reader { sequence, text }, draft) in self.readers.iter_mut().zip(&mut *drafts) {
                if draft.room == 0 {
                    continue;
                }
                text.extend(draft.tokens().last());
                let unread = &text[sequence.len()..];
                if self.runtime.check(sequence.len(), unread).is_err() {
                    draft.room = 0;
                    continue;
                }
                // The text up to the draft is sure to stay.
                let end = unread.len() - usize::from(!draft.tokens().is_empty());
                feeds.push(Feed {
                    marks: unread.len() - 1..end,
                    ..Feed::new(sequence, unread, 1)
                });
                going.push(&mut **draft);
            }
            if !going.is_empty() {
                let step = (&mut feeds[..], OutputSet::FIRST);
                draft::extend(&mut self.runtime, step, &mut going, time)?;
            }
        }
        Ok(())
    }

    /// Moves the reader that has read most of a draft's text to `index`, from there or after, and
    /// takes it back to what they share.
    fn assign(&mut self, index: usize, draft: &Draft) {
        // The draft model has no projector, so it guesses from the text alone.
        let text = Vec::from_iter(draft.history.iter().copied().filter(|&it| !is_media(it)));
        let shared = |at: usize| common_prefix(&self.readers[at].text, &text);
        let candidates = (index..self.readers.len()).map(|at| (shared(at), at));
        let (kept, best) = candidates.max().expect("each draft has a reader");
        self.readers.swap(index, best);
        let reader = &mut self.readers[index];
        (self.runtime).rewind(&mut reader.sequence, kept.min(text.len() - 1));
        reader.text = text;
    }

    /// Takes the pages for a draft, and reads its text until the rest can share a step with those of
    /// the other `count` drafts. Returns whether it is ready.
    fn catch_up(
        &mut self,
        index: usize,
        count: usize,
        draft: &mut Draft,
        is_alone: bool,
    ) -> Result<bool> {
        let (own, idle) = self.readers.split_at_mut(count);
        let (Reader { sequence, text }, runtime) = (&mut own[index], &mut self.runtime);
        draft.room = draft.room.min(runtime.context().saturating_sub(text.len()));
        let (step, mut may_read) = (runtime.bounds().tokens, true);
        while draft.room > 0
            && runtime
                .check(sequence.len(), &text[sequence.len()..])
                .is_ok()
        {
            let unread = &text[sequence.len()..];
            let is_ready = unread.len() <= step / count;
            let len = match is_ready {
                true => unread.len() + draft.room - 1,
                false if may_read => step.min(unread.len() - 1),
                false => break,
            };
            if !runtime.reserve(sequence, len)? {
                let Some(idle) = idle.iter_mut().find(|it| it.sequence.len() > 0) else {
                    break;
                };
                runtime.rewind(&mut idle.sequence, 0);
                idle.text.clear();
            } else if is_ready {
                return Ok(true);
            } else {
                runtime.feed(Feed::new(sequence, &unread[..len], 0), |_| Ok(()))?;
                may_read = is_alone;
            }
        }
        Ok(false)
    }
}

/// Checks that the vocabularies match nearly everywhere. Models of one family may pad theirs
/// differently, and name spare tokens differently.
pub fn check_vocabulary(model: &Metadata, draft: &Metadata) -> Result<()> {
    const KEY: &str = "tokenizer.ggml.tokens";
    if let (Some(MetadataValue::StringArray(own)), Some(MetadataValue::StringArray(other))) =
        (model.value(KEY), draft.value(KEY))
    {
        let same = own.iter().zip(other.iter()).filter(|(a, b)| a == b).count();
        if same * 100 >= own.len().max(other.len()) * 99 {
            return Ok(());
        }
    }
    let fault = "the draft model has another vocabulary; use a smaller model of the same family";
    Err(Error::Input(fault.into()))
}
