//! Where a sequence's media lie among its tokens, and what a step has to be told of them.

use std::ops::Range;

use kiln_base::media::MediaKind;
use kiln_ir::{FloatRows, Position};

use super::item::{PromptFile, is_media};
use crate::runtime::{Feed, SequenceState};

/// What a step gets in the place of a pseudo-token. It is Gemma's padding, whose per-layer embeddings
/// a picture's rows get. Nothing else reads it.
const STAND_IN: u32 = 0;

#[derive(Clone, Default)]
pub struct PromptMedia(Vec<Placed>);

#[derive(Clone)]
struct Placed {
    file: PromptFile,
    /// The tokens that stand for its rows, in at least one run. Markers lie between the runs.
    runs: Vec<Range<usize>>,
}

/// Some tokens of a sequence, with all that the model has to be given for them.
#[derive(Default)]
pub struct MediaFeed {
    pub tokens: Vec<u32>,
    pub floats: Vec<FloatRows>,
    pub positions: Vec<Position>,
    spans: Vec<Range<usize>>,
}

impl MediaFeed {
    pub fn to<'a>(&'a self, sequence: &'a mut SequenceState, outputs: usize) -> Feed<'a> {
        Feed {
            floats: &self.floats,
            positions: &self.positions,
            spans: &self.spans,
            ..Feed::new(sequence, &self.tokens, outputs)
        }
    }
}

impl Placed {
    fn extent(&self) -> Range<usize> {
        self.runs[0].start..self.runs[self.runs.len() - 1].end
    }

    /// How many fewer positions it takes than tokens: a grid takes only as many as its longer side.
    fn saving(&self) -> usize {
        let len = self.file.item.len;
        (self.file.item.grid_columns).map_or(0, |columns| len - columns.max(len / columns))
    }
}

impl PromptMedia {
    pub(super) fn new(tokens: &[u32], files: Vec<PromptFile>) -> Self {
        let mut rows = (0..tokens.len()).filter(|&index| is_media(tokens[index]));
        let place = |file: PromptFile| {
            let mut runs = Vec::<Range<usize>>::new();
            for index in rows.by_ref().take(file.item.len) {
                match runs.last_mut() {
                    Some(run) if run.end == index => run.end += 1,
                    _ => runs.push(index..index + 1),
                }
            }
            (!runs.is_empty()).then_some(Placed { file, runs })
        };
        Self(files.into_iter().filter_map(place).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The rows of all its pictures.
    pub fn picture_rows(&self) -> usize {
        picture_rows(self.0.iter().map(|placed| &placed.file))
    }

    /// Where the last file's rows end.
    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |last| last.extent().end)
    }

    /// The first file that has rows from token `start` on, and has yet to be encoded.
    pub(crate) fn unencoded(&self, start: usize) -> Option<&PromptFile> {
        let is_due = |it: &&Placed| it.extent().end > start && it.file.item.rows.get().is_none();
        self.0.iter().find(is_due).map(|placed| &placed.file)
    }

    /// The runs of tokens inside which no step may end.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let spans = self.0.iter().filter(|placed| placed.file.item.is_span);
        spans.flat_map(|placed| placed.runs.iter().cloned())
    }

    /// Forgets some tokens, and with them the whole of each file that they touch. Returns all that is
    /// forgotten, and whether that has any file.
    pub fn forget(&mut self, mut tokens: Range<usize>) -> (Range<usize>, bool) {
        let (asked, before) = (tokens.clone(), self.0.len());
        let touches =
            |it: &mut Placed| it.extent().start < asked.end && asked.start < it.extent().end;
        for extent in self.0.extract_if(.., touches).map(|it| it.extent()) {
            tokens = tokens.start.min(extent.start)..tokens.end.max(extent.end);
        }
        let runs = self.0.iter_mut().flat_map(|placed| &mut placed.runs);
        for run in runs.filter(|run| run.start >= tokens.end) {
            *run = run.start - tokens.len()..run.end - tokens.len();
        }
        (tokens, self.0.len() < before)
    }

    /// Describes `tokens`, which are those from index `start` on. A file that has not been encoded
    /// gives no rows.
    pub fn feed(&self, tokens: &[u32], start: usize) -> MediaFeed {
        let window = start..start + tokens.len();
        let mut feed = MediaFeed {
            tokens: tokens.into(),
            ..MediaFeed::default()
        };
        for Placed { file, runs } in &self.0 {
            let (item, mut first_row) = (&file.item, 0);
            for run in runs {
                let here = run.start.max(window.start)..run.end.min(window.end);
                if !here.is_empty() {
                    let own = here.start - start..here.end - start;
                    feed.tokens[own.clone()].fill(STAND_IN);
                    feed.spans.extend(item.is_span.then(|| own.clone()));
                    for (input, numbers) in item.rows.get().into_iter().flatten() {
                        let (width, first) =
                            (numbers.len() / item.len, first_row + here.start - run.start);
                        feed.floats.push(FloatRows {
                            input: input.clone(),
                            tokens: own.clone(),
                            numbers: numbers[first * width..][..own.len() * width].into(),
                        });
                    }
                }
                first_row += run.len();
            }
        }
        if self
            .0
            .iter()
            .any(|placed| placed.file.item.grid_columns.is_some())
        {
            feed.positions = window.map(|index| self.position(index)).collect();
        }
        feed
    }

    /// M-RoPE: a grid's tokens share one time, and have their row and column added to that.
    pub fn position(&self, index: usize) -> Position {
        let mut saved = 0;
        for placed in self.0.iter().take_while(|it| it.extent().start <= index) {
            let extent = placed.extent();
            if let Some(columns) = placed.file.item.grid_columns.filter(|_| index < extent.end) {
                let (time, row) = (extent.start - saved, index - extent.start);
                return [time, time + row / columns, time + row % columns].map(|it| it as u32);
            }
            saved += placed.saving();
        }
        [(index - saved) as u32; 3]
    }
}

pub(super) fn picture_rows<'a>(files: impl Iterator<Item = &'a PromptFile>) -> usize {
    let pictures = files.filter(|file| file.item.kind == MediaKind::Image);
    pictures.map(|file| file.item.len).sum()
}
