//! Rearranges the turns that a template is given, without losing any text.

use serde_json::{Value, json};

use super::mends::{Mend, Mends};

pub fn rearranged(mut turns: Vec<Value>, mends: &Mends, has_system: bool) -> Vec<Value> {
    if mends.has(Mend::JoinSystems) {
        let count = turns.iter().take_while(|turn| is_system(turn)).count();
        for turn in Vec::from_iter(turns.drain(count.min(1)..count)) {
            join(&mut turns[0], &turn);
        }
    }
    if mends.has(Mend::DropEmptyReplies) {
        let is_empty = |turn: &Value| turn["content"] == "" && turn.get("tool_calls").is_none();
        turns.retain(|turn| turn["role"] != "assistant" || !is_empty(turn));
    }
    if mends.has(Mend::OpenWithUser) {
        let at = turns.iter().take_while(|turn| is_system(turn)).count();
        if turns.get(at).is_none_or(|turn| turn["role"] != "user") {
            turns.insert(at, json!({"role": "user", "content": ""}));
        }
    }
    if mends.has(Mend::FoldSystem) || !has_system {
        turns = fold_system(turns);
    }
    if mends.has(Mend::JoinNeighbours) {
        turns.dedup_by(|next, kept| can_join(kept, next).then(|| join(kept, next)).is_some());
    }
    if mends.has(Mend::ReplyAfterResults) {
        for turn in std::mem::take(&mut turns) {
            if turn["role"] == "user" && turns.last().is_some_and(|last| last["role"] == "tool") {
                turns.push(json!({"role": "assistant", "content": ""}));
            }
            turns.push(turn);
        }
    }
    match (
        mends.has(Mend::Transcript),
        mends.has(Mend::TranscriptAsSystem),
    ) {
        (_, true) => transcript(&turns, "system"),
        (true, _) => transcript(&turns, "user"),
        _ => turns,
    }
}

pub fn is_system(turn: &Value) -> bool {
    turn["role"] == "system" || turn["role"] == "developer"
}

pub fn can_join(first: &Value, second: &Value) -> bool {
    let calls = first.get("tool_calls").or(second.get("tool_calls"));
    first["role"] == second["role"] && first["role"] != "tool" && calls.is_none()
}

pub fn join(first: &mut Value, second: &Value) {
    let addition = second["content"].as_str().unwrap_or_default();
    if let Value::String(text) = &mut first["content"] {
        if !text.is_empty() && !addition.is_empty() {
            *text += "\n\n";
        }
        *text += addition;
    }
}

/// Moves the text of the system messages at the start to the head of the first user turn.
fn fold_system(mut turns: Vec<Value>) -> Vec<Value> {
    let count = turns.iter().take_while(|turn| is_system(turn)).count();
    if count > 0 {
        let has_user = turns.get(count).is_some_and(|turn| turn["role"] == "user");
        let mut folded = json!({"role": "user", "content": ""});
        for part in turns.drain(..count + usize::from(has_user)) {
            join(&mut folded, &part);
        }
        turns.insert(0, folded);
    }
    turns
}

fn transcript(turns: &[Value], role: &str) -> Vec<Value> {
    let line = |turn: &Value| {
        let [role, text] = ["role", "content"].map(|key| turn[key].as_str().unwrap_or_default());
        match turns.len() {
            1 => text.into(),
            _ => format!("{role}: {text}"),
        }
    };
    let lines = Vec::from_iter(turns.iter().map(line));
    vec![json!({"role": role, "content": lines.join("\n\n")})]
}
