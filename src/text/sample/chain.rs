//! The sampler chain, a stateless function from one row of logits to a token.
//!
//! The usual chain changes a few logits and then applies top-k. It therefore needs only the changed
//! tokens and the top k of the others, and can tell whether a top-k list from the backend contains
//! them all.

use std::collections::HashMap;
use std::sync::Arc;

use kiln_base::{Cause, Error, Result};

use super::candidates::{Candidates, by_logit_descending, is_valid_logit};
use super::nucleus::Nucleus;
use super::order::SamplerStage;
use super::prefilter::Prefilter;
use super::settings::ResolvedSettings;
use super::{draw, mirostat, repetition};
use crate::Tokenizer;
use crate::sample::{Logits, TokenLogit};

/// The longest top-k list that a backend returns.
pub const MAX_TOP_K: usize = 256;
/// Extra room in a top-k list for the padding rows of the output matrix, which are not tokens.
const PADDING: usize = 4;

pub struct SamplerChain {
    pub settings: ResolvedSettings,
    pub tokenizer: Arc<Tokenizer>,
    pub seed: u64,
    bias: HashMap<u32, f32>,
    /// The stages that change a few logits before any filter.
    edits: Vec<SamplerStage>,
    /// How many tokens the first filter keeps, if it goes by rank.
    keep: Option<usize>,
    /// The first filters, if they need only the tokens near the top.
    pub prefilter: Option<Prefilter>,
    /// All the filters, if they are no more than top-p and a temperature.
    pub nucleus: Option<Nucleus>,
    filters: Vec<SamplerStage>,
}

/// The state of a sequence that the samplers read.
#[derive(Clone, Copy)]
pub struct SampleContext<'a> {
    pub history: &'a [u32],
    pub position: usize,
    /// Mirostat's μ, the most surprise that it allows.
    pub mu: f32,
}

pub enum Pick {
    Token {
        token: u32,
        surprise: f32,
    },
    /// The top-k list is too short to decide the token.
    Unknown,
    /// Every token is ruled out.
    Nothing,
}

impl SamplerChain {
    pub fn new(settings: ResolvedSettings, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let mut bias = settings.logit_bias.by_token(tokenizer)?;
        let ends = tokenizer.ends().iter().filter(|_| settings.ignore_eos);
        let banned = tokenizer.suppressed().iter().chain(ends);
        bias.extend(banned.map(|&token| (token, f32::NEG_INFINITY)));

        let mut edits = match settings.mirostat {
            0 => settings.samplers.0.clone(),
            _ => vec![SamplerStage::Temperature],
        };
        edits.retain(|&stage| is_on(stage, &settings));
        let is_filter =
            |stage: &SamplerStage| !matches!(stage, SamplerStage::Penalties | SamplerStage::Dry);
        let mut filters = edits.split_off(edits.iter().position(is_filter).unwrap_or(edits.len()));

        let keeps_argmax = |stage: &&SamplerStage| {
            matches!(
                stage,
                SamplerStage::TopNSigma
                    | SamplerStage::TopK
                    | SamplerStage::TopP
                    | SamplerStage::MinP
            )
        };
        let is_greedy = settings.temperature == 0.0
            && settings.dynatemp_range == 0.0
            && filters.iter().find(|stage| !keeps_argmax(stage))
                == Some(&SamplerStage::Temperature);
        let keep = match filters.first() {
            _ if is_greedy => {
                filters.clear();
                Some(1)
            }
            Some(SamplerStage::TopK) => Some(settings.top_k as usize),
            _ => None,
        };
        let (mass, distance) = (Some(settings.top_p), -settings.min_p.ln());
        let prefilter = match filters[..] {
            _ if settings.min_keep > 1 => None,
            [SamplerStage::TopP, SamplerStage::MinP, ..] => Some((mass, distance)),
            [SamplerStage::TopP, ..] => Some((mass, f32::INFINITY)),
            [SamplerStage::MinP, ..] => Some((None, distance)),
            _ => None,
        };
        let mass = match filters[..] {
            _ if settings.min_keep > 1
                || settings.mirostat > 0
                || settings.dynatemp_range > 0.0 =>
            {
                None
            }
            [SamplerStage::TopP, SamplerStage::Temperature] => Some(settings.top_p),
            [SamplerStage::Temperature] => Some(1.0),
            _ => None,
        };
        let temperature = settings.temperature;
        Ok(Self {
            nucleus: (mass.map(|mass| Nucleus { mass, temperature })).filter(|it| it.is_quick()),
            prefilter: prefilter.map(|(mass, distance)| Prefilter { mass, distance }),
            seed: match settings.seed.0 {
                -1 => fastrand::u64(..),
                seed => seed as u64,
            },
            tokenizer: tokenizer.clone(),
            settings,
            bias,
            edits,
            keep,
            filters,
        })
    }

    /// Returns a length of top-k list that is nearly always enough, or `None` if the chain needs
    /// the whole row.
    pub fn top_k_len(&self) -> Option<usize> {
        let settings = &self.settings;
        let rewards = settings.repeat_penalty < 1.0
            || settings.presence_penalty < 0.0
            || settings.frequency_penalty < 0.0;
        let raises = rewards || self.bias.values().any(|&bias| bias > 0.0);
        let keep = self.keep.filter(|&keep| keep <= MAX_TOP_K && !raises)?;
        let lowered = self.bias.len() + self.edits.len() * MAX_TOP_K / 4;
        Some((keep + lowered + PADDING).min(MAX_TOP_K))
    }

    /// Samples among the tokens that `allows` accepts. A top-k list gives either the same token as
    /// the whole row would, or [`Pick::Unknown`].
    pub fn pick(
        &self,
        scores: Logits,
        context: SampleContext,
        mut allows: impl FnMut(u32) -> bool,
    ) -> Result<Pick> {
        let edits = Vec::from_iter(self.edits.iter().map(|&stage| self.changes(stage, context)));
        if let (Logits::All(logits), Some(nucleus)) = (scores, self.nucleus) {
            let row = self.edited_row(self.unpadded(logits), &edits, allows);
            let drawn = nucleus.draw(&row, self.seed, context.position);
            let (token, surprise) = (drawn.ok_or_else(|| not_finite(context.position))?, 0.0);
            return Ok(token.map_or(Pick::Nothing, |token| Pick::Token { token, surprise }));
        } else if let (Logits::All(logits), Some(prefilter)) = (scores, self.prefilter) {
            let row = self.edited_row(self.unpadded(logits), &edits, allows);
            let candidates = prefilter
                .select(&row)
                .ok_or_else(|| not_finite(context.position))?;
            return Ok(self.finish(candidates, &self.filters[1..], context));
        }
        let keep = self.keep.unwrap_or(usize::MAX);
        let is_token = |best: &&TokenLogit| (best.token as usize) < self.tokenizer.len();
        let mut candidates = match scores {
            Logits::All(logits) => self.gather(self.unpadded(logits), &edits, allows),
            Logits::TopK(_) if self.top_k_len().is_none() => return Ok(Pick::Unknown),
            Logits::TopK(list) => {
                let listed = list.iter().filter(is_token).copied();
                // With no logit changed, the first that are allowed are the ones to keep.
                let is_in_order = edits.is_empty() && self.bias.is_empty();
                let allowed = listed.clone().filter(|best| allows(best.token));
                let allowed = allowed.take(if is_in_order { keep } else { usize::MAX });
                (listed.clone().all(|best| is_valid_logit(best.logit)))
                    .then(|| Candidates(allowed.collect()))
            }
        }
        .ok_or_else(|| not_finite(context.position))?;

        self.apply_edits(&edits, &mut candidates);
        if self.keep.is_some() {
            candidates.keep_top_k(keep);
            // Sorting makes sums round the same way for a top-k list as for a whole row.
            candidates.sort();
        }
        if let Logits::TopK(list) = scores {
            let worst = candidates.get(keep - 1).zip(list.last());
            if worst.is_none_or(|(kept, listed)| by_logit_descending(kept, listed).is_gt()) {
                return Ok(Pick::Unknown);
            }
        }
        Ok(self.finish(candidates, &self.filters, context))
    }

    fn finish(
        &self,
        mut candidates: Candidates,
        filters: &[SamplerStage],
        context: SampleContext,
    ) -> Pick {
        for &stage in filters {
            self.filter(stage, context, &mut candidates);
        }
        self.draw(candidates, context)
    }

    /// Drops the logits of the output matrix's padding rows, which are not tokens.
    pub fn unpadded<'a>(&self, logits: &'a [f32]) -> &'a [f32] {
        &logits[..logits.len().min(self.tokenizer.len())]
    }

    fn gather(
        &self,
        logits: &[f32],
        edits: &[HashMap<u32, f32>],
        mut allows: impl FnMut(u32) -> bool,
    ) -> Option<Candidates> {
        let changed = self.changed(edits);
        let admits = |token| changed.binary_search(&token).is_err() && allows(token);
        let mut candidates = Candidates::select(logits, self.keep.unwrap_or(usize::MAX), admits)?;
        for token in changed {
            let logit = logits.get(token as usize).filter(|_| allows(token));
            candidates.extend(logit.map(|&logit| TokenLogit { token, logit }));
        }
        Some(candidates)
    }

    /// The logits as the first filter sees them. An invalid logit is left in place, so that it is
    /// reported later.
    fn edited_row(
        &self,
        logits: &[f32],
        edits: &[HashMap<u32, f32>],
        mut allows: impl FnMut(u32) -> bool,
    ) -> Vec<f32> {
        let mut row = logits.to_vec();
        for (token, logit) in row.iter_mut().enumerate() {
            if !allows(token as u32) && is_valid_logit(*logit) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let taken = self.changed(edits).into_iter().filter_map(|token| {
            let place = row.get_mut(token as usize).filter(|it| it.is_finite())?;
            let logit = std::mem::replace(place, f32::NEG_INFINITY);
            Some(TokenLogit { token, logit })
        });
        let mut changed = Candidates(taken.collect());
        self.apply_edits(edits, &mut changed);
        (changed.iter()).for_each(|it| row[it.token as usize] = it.logit);
        row
    }

    /// The tokens that the bias or an edit changes, in order.
    fn changed(&self, edits: &[HashMap<u32, f32>]) -> Vec<u32> {
        let maps = edits.iter().chain([&self.bias]);
        let mut changed = Vec::from_iter(maps.flat_map(|map| map.keys().copied()));
        changed.sort_unstable();
        changed.dedup();
        changed
    }

    fn apply_edits(&self, edits: &[HashMap<u32, f32>], to: &mut Candidates) {
        edit(to, &self.bias, |logit, bias| logit + bias);
        for (&stage, changes) in self.edits.iter().zip(edits) {
            self.apply_changes(stage, changes, to);
        }
    }

    fn changes(&self, stage: SamplerStage, context: SampleContext) -> HashMap<u32, f32> {
        match stage {
            SamplerStage::Dry => repetition::dry(context.history, &self.settings, &self.tokenizer),
            _ => repetition::counts(context.history, &self.settings),
        }
    }

    fn apply_changes(&self, stage: SamplerStage, changes: &HashMap<u32, f32>, to: &mut Candidates) {
        edit(to, changes, |logit, amount| match stage {
            SamplerStage::Dry => logit - amount,
            _ => repetition::penalise(logit, amount, &self.settings),
        });
    }

    fn filter(&self, stage: SamplerStage, context: SampleContext, candidates: &mut Candidates) {
        let (settings, min_keep) = (&self.settings, self.settings.min_keep as usize);
        match stage {
            SamplerStage::Penalties | SamplerStage::Dry => {
                self.apply_changes(stage, &self.changes(stage, context), candidates);
            }
            SamplerStage::TopNSigma => candidates.top_n_sigma(settings.top_n_sigma),
            SamplerStage::TopK => candidates.keep_top_k(settings.top_k as usize),
            SamplerStage::Typical => candidates.typical(settings.typical_p, min_keep),
            SamplerStage::TopP => candidates.top_p(settings.top_p, min_keep),
            SamplerStage::MinP => candidates.keep_within(-settings.min_p.ln(), min_keep),
            SamplerStage::Xtc => {
                if draw::chance(self.seed, context.position) < f64::from(settings.xtc_probability) {
                    candidates.xtc(settings.xtc_threshold, min_keep);
                }
            }
            SamplerStage::Temperature
                if settings.dynatemp_range > 0.0 && settings.mirostat == 0 =>
            {
                let lowest = (settings.temperature - settings.dynatemp_range).max(0.0);
                let highest = settings.temperature + settings.dynatemp_range;
                let share = candidates
                    .normalized_entropy()
                    .powf(settings.dynatemp_exponent);
                candidates.apply_temperature(lowest + (highest - lowest) * share);
            }
            SamplerStage::Temperature => candidates.apply_temperature(settings.temperature),
        }
    }

    fn draw(&self, mut candidates: Candidates, context: SampleContext) -> Pick {
        let version = self.settings.mirostat;
        if version > 0 {
            mirostat::truncate(&mut candidates, version, context.mu, self.tokenizer.len());
        }
        let Some(token) = draw::draw(candidates.weights(), self.seed, context.position) else {
            return Pick::Nothing;
        };
        // Only Mirostat uses the surprise, so it is not computed otherwise.
        let index = (candidates.iter()).position(|kept| version > 0 && kept.token == token);
        let surprise = index.map_or(0.0, |index| {
            -candidates.probabilities()[index].log2() as f32
        });
        Pick::Token { token, surprise }
    }
}

fn is_on(stage: SamplerStage, settings: &ResolvedSettings) -> bool {
    match stage {
        SamplerStage::Penalties => {
            let amounts = [settings.presence_penalty, settings.frequency_penalty];
            settings.repeat_last_n != 0 && (settings.repeat_penalty != 1.0 || amounts != [0.0; 2])
        }
        SamplerStage::Dry => settings.dry_multiplier > 0.0 && settings.dry_penalty_last_n != 0,
        SamplerStage::TopNSigma => settings.top_n_sigma > 0.0,
        SamplerStage::TopK => settings.top_k > 0,
        SamplerStage::Typical => settings.typical_p < 1.0,
        SamplerStage::TopP => settings.top_p < 1.0,
        SamplerStage::MinP => settings.min_p > 0.0,
        SamplerStage::Xtc => settings.xtc_probability > 0.0 && settings.xtc_threshold <= 0.5,
        SamplerStage::Temperature => true,
    }
}

fn edit(
    candidates: &mut Candidates,
    amounts: &HashMap<u32, f32>,
    change: impl Fn(f32, f32) -> f32,
) {
    if !amounts.is_empty() {
        for kept in candidates.iter_mut() {
            if let Some(&amount) = amounts.get(&kept.token) {
                kept.logit = change(kept.logit, amount).min(f32::MAX);
            }
        }
    }
    candidates.drop_impossible();
}

pub fn not_finite(position: usize) -> Error {
    Cause::NotFinite { position }.into()
}
