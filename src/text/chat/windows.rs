//! Renders a conversation that takes too many steps at once, a window of turns at a time.
//!
//! Some templates scan all the messages for each one, so their work grows with the square of the
//! length. A larger budget would make them slow, and would let a hostile template take as much more
//! memory. Instead each window is rendered within a short conversation that has the same beginning
//! and the same kind of end, and is cut out of the result where its turns' texts end.

use kiln_base::Result;
use serde_json::{Value, json};

use super::turns::is_system;
use crate::template::{Bookmark, MAX_OUTPUT_BYTES, too_many_steps, too_much_output};

/// The number of turns in a window.
pub const WINDOW: usize = 128;

pub fn render(turns: &[Value], render: impl Fn(Vec<Value>) -> Result<String>) -> Result<String> {
    let has_role = |at: usize, role: &str| turns.get(at).is_some_and(|turn| turn["role"] == role);
    // A call is never parted from its results.
    let can_end = |at: usize| {
        let turn = &turns[at];
        turn["content"].is_string()
            && turn.get("tool_calls").is_none()
            && !is_system(turn)
            && !has_role(at + 1, "tool")
    };
    let systems = turns.iter().take_while(|turn| is_system(turn)).count();
    let users = Vec::from_iter((0..turns.len()).filter(|&at| has_role(at, "user")));

    let (mut prompt, mut start) = (String::new(), None::<usize>);
    loop {
        let next = start.map_or(0, |start| start + 1);
        let end = (next + WINDOW..turns.len().saturating_sub(1)).find(|&at| can_end(at));
        let mut window = Vec::new();
        if let Some(start) = start {
            let group = (0..=start).rfind(|&at| !has_role(at, "tool")).unwrap_or(0);
            let user = users[..users.partition_point(|&at| at <= start)].last();
            window.extend_from_slice(&turns[..systems.min(group)]);
            window.extend(user.filter(|&&at| at < group).map(|&at| turns[at].clone()));
            window.extend_from_slice(&turns[group..=start]);
            mark_last(&mut window, 0);
        }
        window.extend_from_slice(&turns[next..end.map_or(turns.len(), |end| end + 1)]);
        if let Some(end) = end {
            mark_last(&mut window, 1);
            // Templates treat the last turn, and the turns after the user's last, differently.
            let has_later_user = users.last().is_some_and(|&at| at > end);
            if !has_role(end, "assistant") || !has_later_user {
                window.push(json!({"role": "assistant", "content": "."}));
            }
            if has_later_user {
                window.push(json!({"role": "user", "content": "."}));
            }
        }

        let (text, cuts) = Bookmark::Cut.take_from(&render(window)?);
        let cut = |number| cuts.iter().find(|cut| cut.0 == number).map(|cut| cut.1);
        let from = start.map_or(Some(0), |_| cut(0));
        let to = end.map_or(Some(text.len()), |_| cut(1));
        let piece = from.zip(to).and_then(|(from, to)| text.get(from..to));
        prompt += piece.ok_or_else(too_many_steps)?;
        if prompt.len() > MAX_OUTPUT_BYTES {
            return Err(too_much_output());
        } else if end.is_none() {
            return Ok(prompt);
        }
        start = end;
    }
}

/// Puts a bookmark where the last turn's text ends, before any blank space that a template may
/// trim.
fn mark_last(window: &mut [Value], number: usize) {
    if let Some(Value::String(text)) = window.last_mut().map(|turn| &mut turn["content"]) {
        text.insert_str(text.trim_end().len(), &Bookmark::Cut.spelling(number));
    }
}
