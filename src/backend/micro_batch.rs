//! Cuts a step into micro-batches: smaller steps that do the same when they run in order.

use std::ops::Range;

use kiln_ir::{Mark, PAGE, Sequence, Step};

/// Returns the part of each sequence that lies in `rows`. Its rows are numbered from the start of
/// `rows`, and it comes with the whole sequence.
pub fn sequences_in(
    step: &Step,
    rows: Range<usize>,
) -> impl Iterator<Item = (Sequence, &Sequence)> {
    let first = (step.sequences).partition_point(|whole| whole.rows.end <= rows.start);
    step.sequences[first..].iter().map_while(move |whole| {
        let own = within(&whole.rows, &rows)?;
        let part = Sequence {
            position: whole.position + (rows.start + own.start - whole.rows.start),
            rows: own,
            ..*whole
        };
        Some((part, whole))
    })
}

/// Returns the outputs that lie in `rows`. Those of `step` have to be sorted.
pub fn outputs_in(step: &Step, rows: Range<usize>) -> &[u32] {
    let before = |row| (step.outputs).partition_point(|&output| (output as usize) < row);
    &step.outputs[before(rows.start)..before(rows.end)]
}

/// Returns the step of the tokens in `rows`, for a graph with this many cache groups.
pub fn cut(step: &Step, rows: Range<usize>, groups: usize) -> Step {
    let (mut sequences, mut pages) = (Vec::new(), Vec::new());
    for (mut part, whole) in sequences_in(step, rows.clone()) {
        // A table's length follows from the end of its sequence, so a chunk needs its own tables.
        part.tables = pages.len();
        for group in 0..groups {
            pages.extend(&step.page_table(whole, group)[..part.end().div_ceil(PAGE)]);
        }
        sequences.push(part);
    }
    let outputs = outputs_in(step, rows.clone());
    Step {
        tokens: step.tokens[rows.clone()].to_vec(),
        sequences,
        pages,
        outputs: outputs.iter().map(|row| row - rows.start as u32).collect(),
        second_texts: (step.second_texts.iter())
            .filter_map(|text| within(text, &rows))
            .collect(),
        spans: (step.spans.iter())
            .filter_map(|span| within(span, &rows))
            .collect(),
        marks: (step.marks.iter().filter(|mark| rows.contains(&mark.row)))
            .map(|mark| Mark {
                row: mark.row - rows.start,
                ..*mark
            })
            .collect(),
        floats: (step.floats.iter())
            .filter_map(|floats| floats.within(rows.clone(), 0))
            .collect(),
        positions: step.positions.get(rows).unwrap_or_default().to_vec(),
        wanted: step.wanted,
        top_k: step.top_k.filter(|_| !outputs.is_empty()),
    }
}

/// Returns the part of `range` that lies in `window`, numbered from the window's start.
fn within(range: &Range<usize>, window: &Range<usize>) -> Option<Range<usize>> {
    let (start, end) = (range.start.max(window.start), range.end.min(window.end));
    (start < end).then(|| start - window.start..end - window.start)
}
