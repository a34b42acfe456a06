//! Expected values are worked out by hand, or by the plain method that the code avoids.

mod grammars;
mod schemas;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use kiln_formats::gguf::Metadata;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{load, metadata, plain};
use crate::sample::TokenLogit;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(load(&metadata("gpt2"))));

fn settings(json: &Value) -> Settings {
    serde_json::from_value(json.clone()).unwrap()
}

/// Builds a sampler that has only the filters in `json`.
fn sampler(json: &Value) -> Sampler {
    let unfiltered = json!({"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7});
    Sampler::new(&settings(json).or(&settings(&unfiltered)), &TOKENIZER, None).unwrap()
}

fn choose(sampler: &mut Sampler, logits: &[f32], history: &[u32], position: usize) -> u32 {
    let choice = sampler.sample(Logits::All(logits), history, position);
    choice.unwrap().unwrap().token
}

fn random_logits(rng: &mut fastrand::Rng) -> Vec<f32> {
    // The logits are coarse so that there are ties, and they include padding rows.
    Vec::from_iter((0..TOKENIZER.len() + 3).map(|_| rng.i32(-40..40) as f32 / 8.0))
}

/// Returns the top-k list that a GPU would.
fn top_k(logits: &[f32], count: usize) -> Vec<TokenLogit> {
    let mut list = Vec::from_iter(
        (0..)
            .zip(logits)
            .map(|(token, &logit)| TokenLogit { token, logit }),
    );
    list.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    list.truncate(count);
    list
}

/// Samples a model whose logits are ln 1, ln 4, ln 2 and ln 3, after the tokens 3, 1, 1.
#[track_caller]
fn assert_distribution(json: Value, weights: [f64; 4]) {
    const COUNT: usize = 5000;
    let (mut sampler, logits) = (sampler(&json), [1.0f32, 4.0, 2.0, 3.0].map(f32::ln));
    let drawn = Vec::from_iter((0..COUNT).map(|at| choose(&mut sampler, &logits, &[3, 1, 1], at)));
    for (token, weight) in (0..).zip(weights) {
        let expected = weight / weights.iter().sum::<f64>();
        let seen = drawn.iter().filter(|&&drawn| drawn == token).count() as f64 / COUNT as f64;
        let deviation = (expected * (1.0 - expected) / COUNT as f64).sqrt();
        assert!(
            (seen - expected).abs() <= 4.0 * deviation,
            "{token}: {seen}"
        );
    }
}

#[test]
fn tokens_are_drawn_by_their_tempered_probabilities() {
    assert_distribution(json!({}), [1.0, 4.0, 2.0, 3.0]);
    assert_distribution(json!({"temperature": 0.5}), [1.0, 16.0, 4.0, 9.0]);
    assert_distribution(json!({"temperature": f32::MAX}), [1.0; 4]);
    // The entropy is 0.9232 of the most, so the temperature is 0.5 + 0.9232^8.
    let weights = [1.0f64, 4.0, 2.0, 3.0].map(|weight| weight.powf(1.0 / 1.0278));
    assert_distribution(
        json!({"dynatemp_range": 0.5, "dynatemp_exponent": 8}),
        weights,
    );
    let cold = json!({"temperature": 0.75, "dynatemp_range": 0.25, "dynatemp_exponent": 100});
    assert_distribution(cold, [1.0, 16.0, 4.0, 9.0]);
}

#[test]
fn each_extreme_setting_is_greedy() {
    let extremes = json!([
        {"temperature": 0}, {"temperature": 1e-44}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1},
        {"mirostat": 1, "temperature": 0},
    ]);
    for json in extremes.as_array().unwrap() {
        assert_distribution(json.clone(), [0.0, 1.0, 0.0, 0.0]);
    }
}

#[test]
fn each_filter_keeps_its_tokens() {
    assert_distribution(json!({"top_k": 2}), [0.0, 4.0, 0.0, 3.0]);
    assert_distribution(json!({"top_k": i64::MAX}), [1.0, 4.0, 2.0, 3.0]);
    assert_distribution(json!({"top_p": 0.75}), [0.0, 4.0, 2.0, 3.0]);
    assert_distribution(json!({"min_p": 0.6}), [0.0, 4.0, 0.0, 3.0]);
    assert_distribution(json!({"min_p": 0.9, "min_keep": 3}), [0.0, 4.0, 2.0, 3.0]);
    // The standard deviation of the logits is 0.52.
    assert_distribution(json!({"top_n_sigma": 1}), [0.0, 4.0, 0.0, 3.0]);
    // The entropy is 1.28, and the surprises are 2.30, 0.92, 1.61 and 1.20.
    assert_distribution(json!({"typical_p": 0.4}), [0.0, 0.0, 2.0, 3.0]);
    assert_distribution(
        json!({"xtc_probability": 1, "xtc_threshold": 0.15}),
        [1.0, 0.0, 2.0, 0.0],
    );
    let half = [0.1 + 1.0 / 6.0, 0.4, 0.2 + 2.0 / 6.0, 0.3 + 3.0 / 6.0];
    assert_distribution(json!({"xtc_probability": 0.5, "xtc_threshold": 0.25}), half);
}

#[test]
fn the_samplers_run_in_their_order() {
    assert_distribution(json!({"top_k": 3, "top_p": 0.75}), [0.0, 4.0, 0.0, 3.0]);
    assert_distribution(json!({"top_p": 0.75, "min_p": 0.4}), [0.0, 4.0, 2.0, 3.0]);
    assert_distribution(
        json!({"top_p": 0.75, "temperature": 0.5}),
        [0.0, 16.0, 4.0, 9.0],
    );
    for order in [
        json!("tp"),
        json!("temperature;top_p"),
        json!(["temp", "top-p"]),
    ] {
        let json = json!({"top_p": 0.75, "temperature": 0.5, "top_k": 1, "samplers": order});
        assert_distribution(json, [0.0, 16.0, 0.0, 9.0]);
    }
}

#[test]
fn penalties_and_biases_change_the_logits() {
    let ln2 = 2f64.ln();
    assert_distribution(json!({"repeat_penalty": 2}), [1.0, 2.0, 2.0, 3f64.sqrt()]);
    assert_distribution(json!({"presence_penalty": ln2}), [1.0, 2.0, 2.0, 1.5]);
    assert_distribution(json!({"frequency_penalty": ln2}), [1.0, 1.0, 2.0, 1.5]);
    assert_distribution(
        json!({"frequency_penalty": ln2, "repeat_last_n": 1}),
        [1.0, 2.0, 2.0, 3.0],
    );
    assert_distribution(
        json!({"presence_penalty": 9, "top_k": 2}),
        [1.0, 0.0, 2.0, 0.0],
    );
    assert_distribution(
        json!({"logit_bias": {"0": ln2, "1": -100}}),
        [2.0, 0.0, 2.0, 3.0],
    );
    assert_distribution(
        json!({"logit_bias": [[0, 9], [3, false]], "top_k": 1}),
        [1.0, 0.0, 0.0, 0.0],
    );
}

#[test]
fn dry_penalises_what_would_lengthen_a_repeat() {
    let resolved = settings(&json!({"dry_multiplier": 1, "dry_base": 2})).resolve();
    let tokens = |text: &str| Vec::from_iter(text.chars().map(|c| plain(&TOKENIZER, [c as u8])[0]));
    let penalties = |text| {
        let penalties = repetition::dry(&tokens(text), &resolved, &TOKENIZER).into_iter();
        let shown = |(token, cost)| format!("{}{cost}", TOKENIZER.token_bytes(token)[0] as char);
        Vec::from_iter(BTreeSet::from_iter(penalties.map(shown)))
    };
    assert_eq!(penalties("abcdXcdYdZabcd"), ["X4", "Y1"]);
    assert_eq!(penalties("a:cdeXa:cde"), ["X2"]);
    assert_eq!(penalties("aaaaa"), ["a4"]);
    assert!(penalties("abc:abc").is_empty() && penalties("").is_empty());
}

#[test]
fn mirostat_holds_the_surprise_at_its_target() {
    let logits = Vec::from_iter((1..=TOKENIZER.len()).map(|rank| -1.1 * (rank as f32).ln()));
    for (version, target) in [(1, 2.0), (1, 4.0), (2, 2.0), (2, 4.0)] {
        let mut sampler = sampler(&json!({"mirostat": version, "mirostat_tau": target}));
        let drawn = Vec::from_iter((0..1000).map(|at| choose(&mut sampler, &logits, &[], at)));
        let mut entropy = 0.0;
        for token in BTreeSet::from_iter(&drawn) {
            let share = drawn.iter().filter(|&drawn| drawn == token).count() as f64 / 1000.0;
            entropy -= share * share.log2();
        }
        assert!(
            (entropy - target).abs() < 0.4,
            "{version} {target}: {entropy}"
        );
    }
}

#[test]
fn selection_keeps_what_a_full_sort_would() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let logits = random_logits(&mut rng);
        let (k, top_p) = (rng.usize(1..600), rng.f32());
        let sorted = top_k(&logits, k);
        let weight = |best: &TokenLogit| f64::from(best.logit).exp();
        let mut missing = f64::from(top_p) * sorted.iter().map(weight).sum::<f64>();
        let mut expected = Vec::new();
        for best in sorted {
            expected.extend((missing > 0.0).then_some(best));
            missing -= weight(&best);
        }
        let mut candidates = Candidates::select(&logits, k, |_| true).unwrap();
        candidates.top_p(top_p, 0);
        candidates.sort();
        assert_eq!(candidates.0, expected);
    }
}

#[test]
fn a_list_of_the_best_gives_the_token_of_the_whole_row_or_none() {
    let mut rng = fastrand::Rng::with_seed(2);
    let cases = json!([
        {}, {"temperature": 0}, {"ignore_eos": true, "logit_bias": {"9": -1}},
        {"repeat_penalty": 1.5, "dry_multiplier": 1, "typical_p": 0.9, "xtc_probability": 0.5},
    ]);
    for json in cases.as_array().unwrap() {
        let mut sampler = Sampler::new(&settings(json), &TOKENIZER, None).unwrap();
        let mut history = Vec::new();
        for position in 0..100 {
            let logits = random_logits(&mut rng);
            let token = choose(&mut sampler, &logits, &history, position);
            let enough = sampler.top_k_len().unwrap();
            let mut from_list = |count| {
                let choice =
                    sampler.sample(Logits::TopK(&top_k(&logits, count)), &history, position);
                choice.unwrap().map(|choice| choice.token)
            };
            assert_eq!(from_list(enough), Some(token), "{json}");
            assert!(from_list(rng.usize(1..50)).is_none_or(|short| short == token));
            assert!((token as usize) < TOKENIZER.len());
            history.push(token);
        }
    }
    assert_eq!(
        sampler(&json!({"top_k": 9, "logit_bias": {"9": 1}})).top_k_len(),
        None
    );
}

#[test]
fn a_draw_depends_on_the_seed_and_position_alone() {
    let draws = |seed: u64, positions: &mut dyn Iterator<Item = usize>| {
        let mut sampler = sampler(&json!({"seed": seed}));
        Vec::from_iter(positions.map(|at| choose(&mut sampler, &[0.0; 300], &[], at)))
    };
    let forwards = draws(7, &mut (0..20));
    assert!(
        draws(7, &mut (0..20).rev())
            .iter()
            .eq(forwards.iter().rev())
    );
    assert!(
        draws(8, &mut (0..20))
            .iter()
            .filter(|token| forwards.contains(token))
            .count()
            < 6
    );
}

#[test]
fn suppressed_tokens_never_come_and_nor_do_ends_that_are_ignored() {
    let mut metadata = metadata("gpt2");
    metadata.set("tokenizer.ggml.suppress_tokens", &[5i32][..]);
    let (tokenizer, mut logits) = (Arc::new(load(&metadata)), [0.0; 9]);
    let end = tokenizer.ends()[0];
    (logits[5], logits[end as usize], logits[7]) = (3.0, 2.0, 1.0);
    for (ignore_eos, expected) in [(false, end), (true, 7)] {
        let settings = settings(&json!({"temperature": 0, "ignore_eos": ignore_eos}));
        let mut sampler = Sampler::new(&settings, &tokenizer, None).unwrap();
        assert_eq!(choose(&mut sampler, &logits, &[], 0), expected);
    }
}

#[test]
fn log_probabilities_are_the_models_own() {
    let mut sampler = sampler(&json!({"n_probs": 2, "logit_bias": {"0": 50}, "temperature": 0.1}));
    let logits = [1.0f32, 4.0, 2.0, 3.0].map(f32::ln);
    let choice = sampler
        .sample(Logits::All(&logits), &[], 0)
        .unwrap()
        .unwrap();
    let Probabilities { logprob, top } = choice.probabilities.unwrap();
    let percent = |logprob: f32| (logprob.exp() * 100.0).round();
    assert_eq!(
        (choice.token, percent(logprob), sampler.top_k_len()),
        (0, 10.0, None)
    );
    assert!(
        top.iter()
            .map(|&(token, p)| (token, percent(p)))
            .eq([(1, 40.0), (3, 30.0)])
    );
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let broken: [&[f32]; 4] = [
        &[9.0, f32::NAN],
        &[0.0, f32::INFINITY],
        &[f32::NEG_INFINITY],
        &[],
    ];
    for json in [
        json!({}),
        json!({"temperature": 0}),
        json!({"mirostat": 1, "typical_p": 0.5}),
    ] {
        for logits in broken {
            let error = sampler(&json)
                .sample(Logits::All(logits), &[], 0)
                .unwrap_err();
            assert!(error.to_string().contains("not finite"));
        }
    }
    let list = top_k(broken[0], 2);
    assert!(
        sampler(&json!({"top_k": 1}))
            .sample(Logits::TopK(&list), &[], 0)
            .is_err()
    );
}

#[test]
fn settings_are_layered_and_a_fault_is_named() {
    let mut metadata = Metadata::default();
    metadata.set("general.sampling.temp", 0.6f32);
    metadata.set("general.sampling.top_k", 20i32);
    metadata.set("general.sampling.penalty_repeat", 1.25f32);
    metadata.set("general.sampling.top_p", 7.0f32);
    let mut layered = settings(&json!({"top_k": 5})).or(&Settings::from_metadata(&metadata));
    layered.set("min-p", ".5").unwrap();
    let expected = json!({"temperature": 0.6, "top_k": 5, "repeat_penalty": 1.25, "min_p": 0.5});
    assert_eq!(layered, settings(&expected));
    assert_eq!(settings(&json!(Settings::defaults())), Settings::defaults());

    let mut error = |name, value| layered.set(name, value).unwrap_err().to_string();
    assert_eq!(error("top-p", "1.5"), "top_p cannot be 1.5; use 0 to 1");
    assert_eq!(
        error("temp", "9x"),
        "temperature cannot be `9x`; use a number"
    );
    assert!(error("top_k", "0.5").ends_with("; use a whole number"));
    assert!(error("ignore_eos", "2").ends_with("; use true or false"));
    assert!(error("warmth", "1").contains("`warmth` is not a setting"));
    for (name, value) in [
        ("temperature", "1e99"),
        ("mirostat", "3"),
        ("samplers", "top_q"),
    ] {
        assert!(error(name, value).starts_with(name));
    }
    let unknown = settings(&json!({"logit_bias": {"99999": 1}}));
    assert!(Sampler::new(&unknown, &TOKENIZER, None).is_err());
}

#[test]
fn filtering_near_the_top_chooses_as_filtering_every_token_does() {
    let cases = json!([
        {"top_p": 0.9}, {"min_p": 0.1}, {"top_p": 0.3, "min_p": 0.05},
        {"top_p": 0.95, "min_p": 0.3},
        {"top_p": 0.6, "min_p": 0.2, "samplers": "mpt"},
        {"top_p": 0.7, "presence_penalty": -3, "repeat_penalty": 1.5, "logit_bias": {"5": 4}},
        {"top_p": 0.5, "temperature": 1}, {"top_p": 0.9, "temperature": 0.6},
        {"top_p": 0.6, "temperature": 1, "presence_penalty": -3, "logit_bias": {"5": 4}},
        {"temperature": 0.1}, {"temperature": 3},
    ]);
    let mut rng = fastrand::Rng::with_seed(1);
    for json in cases.as_array().unwrap() {
        let (mut json, is_nucleus) = (json.clone(), json.get("temperature").is_some());
        if !is_nucleus {
            // This is so high that every token that is left is as likely as any other.
            json["temperature"] = 1000.into();
        }
        let (quick, mut general) = (sampler(&json), sampler(&json));
        let chain = Arc::get_mut(&mut general.chain).unwrap();
        assert!(chain.prefilter.take().is_some() || is_nucleus);
        assert_eq!(chain.nucleus.take().is_some(), is_nucleus);
        for position in 0..if is_nucleus { 300 } else { 60 } {
            let (spread, mut logits) = (rng.f32() * 4.0, random_logits(&mut rng));
            logits.iter_mut().for_each(|logit| *logit *= spread);
            if is_nucleus && position % 3 == 0 {
                logits.iter_mut().for_each(|logit| *logit = logit.round());
            }
            logits[9] = if position == 0 {
                f32::NAN
            } else {
                f32::NEG_INFINITY
            };
            let context = SampleContext {
                history: &[3, 9, 1, 1],
                position,
                mu: 0.0,
            };
            let allows = |token| position % 2 == 1 || token % 3 > 0;
            let pick = |it: &Sampler| match it.chain.pick(Logits::All(&logits), context, allows) {
                Ok(Pick::Token { token, .. }) => Some(token),
                _ => None,
            };
            assert_eq!(pick(&quick), pick(&general), "{json} {position}");
            assert_eq!(pick(&quick).is_none(), position == 0);
        }
    }
}
