//! The penalties that depend on a sequence's history: repeat, frequency, presence and DRY.

use std::collections::HashMap;

use super::settings::ResolvedSettings;
use crate::Tokenizer;

/// The last `count` tokens, or all if it is negative.
fn window(history: &[u32], count: i64) -> &[u32] {
    &history[history
        .len()
        .saturating_sub(count.try_into().unwrap_or(usize::MAX))..]
}

/// How often each recent token came.
pub fn counts(history: &[u32], settings: &ResolvedSettings) -> HashMap<u32, f32> {
    let mut counts = HashMap::new();
    for &token in window(history, settings.repeat_last_n) {
        *counts.entry(token).or_default() += 1.0;
    }
    counts
}

pub fn penalise(logit: f32, count: f32, settings: &ResolvedSettings) -> f32 {
    let scaled = match logit > 0.0 {
        true => logit / settings.repeat_penalty,
        false => logit * settings.repeat_penalty,
    };
    scaled - (count * settings.frequency_penalty + settings.presence_penalty)
}

/// DRY (Weidmann, 2024): returns the penalty for each token that would lengthen a repeated passage.
pub fn dry(
    history: &[u32],
    settings: &ResolvedSettings,
    tokenizer: &Tokenizer,
) -> HashMap<u32, f32> {
    let recent = window(history, settings.dry_penalty_last_n);
    let backwards = Vec::from_iter(recent.iter().rev().copied());
    let repeats = common_prefixes(&backwards);
    let longest = repeats.iter().copied().max().unwrap_or(0);
    let breakers = &settings.dry_sequence_breakers;
    let limit = tokens_since_breaker(recent, longest, breakers, tokenizer);

    let mut penalties = HashMap::new();
    for (&follower, &length) in backwards.iter().zip(repeats.iter().skip(1)) {
        if let Some(excess) = length
            .min(limit)
            .checked_sub(settings.dry_allowed_length as usize)
        {
            let penalty = settings.dry_multiplier * settings.dry_base.powf(excess as f32);
            let worst = penalties.entry(follower).or_insert(0.0);
            *worst = penalty.min(f32::MAX / 2.0).max(*worst);
        }
    }
    penalties.retain(|&token, _| last_break(&tokenizer.token_bytes(token), breakers).is_none());
    penalties
}

/// How many of the last tokens come after every breaker, if that is at most `enough`.
fn tokens_since_breaker(
    tokens: &[u32],
    enough: usize,
    breakers: &[String],
    tokenizer: &Tokenizer,
) -> usize {
    // A breaker has no more tokens than bytes.
    let reach = breakers.iter().map(String::len).max().unwrap_or(0);
    let (mut text, mut starts) = (Vec::new(), Vec::new());
    for &token in &tokens[tokens.len().saturating_sub(enough + reach)..] {
        starts.push(text.len());
        text.extend(tokenizer.token_bytes(token));
    }
    let end = last_break(&text, breakers).unwrap_or(0);
    starts.iter().filter(|&&start| start >= end).count()
}

/// Where the last breaker ends.
fn last_break(text: &[u8], breakers: &[String]) -> Option<usize> {
    let ends_at = |end: usize, b: &String| !b.is_empty() && text[..end].ends_with(b.as_bytes());
    (1..=text.len()).rfind(|&end| breakers.iter().any(|breaker| ends_at(end, breaker)))
}

/// For each later index, returns how many tokens from there on match the start of `tokens`. This is
/// the Z algorithm.
fn common_prefixes(tokens: &[u32]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    let mut known = 0..0;
    for at in 1..tokens.len() {
        let mut length = match known.contains(&at) {
            true => lengths[at - known.start].min(known.end - at),
            false => 0,
        };
        while tokens.get(at + length) == Some(&tokens[length]) {
            length += 1;
        }
        lengths[at] = length;
        if at + length > known.end {
            known = at..at + length;
        }
    }
    lengths
}
