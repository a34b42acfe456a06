use std::collections::BTreeSet;

use super::*;

const UNFILTERED: SamplerOptions = SamplerOptions {
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    seed: 7,
};

fn draws(options: SamplerOptions, logits: &[f32], count: usize) -> Vec<u32> {
    let sampler = Sampler::new(options).unwrap();
    let sample = |position| sampler.sample(logits, position).unwrap();
    (0..count).map(sample).collect()
}

/// Samples a model whose probabilities are 0.1, 0.4, 0.2 and 0.3.
#[track_caller]
fn assert_odds(change: impl Fn(&mut SamplerOptions), odds: [f64; 4]) {
    const COUNT: usize = 20_000;
    let mut options = UNFILTERED;
    change(&mut options);
    let drawn = draws(options, &[1.0f32, 4.0, 2.0, 3.0].map(f32::ln), COUNT);
    for (token, odd) in (0..).zip(odds) {
        let expected = odd / odds.iter().sum::<f64>();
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
    assert_odds(|_| {}, [1.0, 4.0, 2.0, 3.0]);
    assert_odds(|o| o.temperature = 0.5, [1.0, 16.0, 4.0, 9.0]);
    assert_odds(|o| o.temperature = f32::MAX, [1.0; 4]);
}

#[test]
fn each_extreme_setting_is_greedy() {
    let greedy = [0.0, 1.0, 0.0, 0.0];
    assert_odds(|o| o.temperature = 0.0, greedy);
    assert_odds(|o| o.temperature = 1e-44, greedy);
    assert_odds(|o| o.top_k = 1, greedy);
    assert_odds(|o| o.top_p = 0.0, greedy);
    assert_odds(|o| o.min_p = 1.0, greedy);
}

#[test]
fn each_filter_keeps_the_likeliest() {
    assert_odds(|o| o.top_k = 2, [0.0, 4.0, 0.0, 3.0]);
    assert_odds(|o| o.top_k = usize::MAX, [1.0, 4.0, 2.0, 3.0]);
    assert_odds(|o| o.top_p = 0.75, [0.0, 4.0, 2.0, 3.0]);
    assert_odds(|o| o.min_p = 0.6, [0.0, 4.0, 0.0, 3.0]);
}

#[test]
fn top_p_comes_after_top_k_and_before_min_p_and_the_temperature() {
    assert_odds(|o| (o.top_k, o.top_p) = (3, 0.75), [0.0, 4.0, 0.0, 3.0]);
    assert_odds(|o| (o.top_p, o.min_p) = (0.75, 0.4), [0.0, 4.0, 2.0, 3.0]);
    assert_odds(
        |o| (o.top_p, o.temperature) = (0.75, 0.5),
        [0.0, 16.0, 4.0, 9.0],
    );
}

#[test]
fn selection_keeps_what_a_full_sort_would() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        // Coarse, so that there are ties.
        let logits: Vec<_> = (0..rng.usize(1..500))
            .map(|_| rng.i32(-40..40) as f32 / 8.0)
            .collect();
        let (k, top_p, min_p) = (rng.usize(1..600), rng.f32(), rng.f32() / 2.0);

        let mut sorted: Vec<_> = (0u32..)
            .zip(logits.iter().map(|&l| f64::from(l).exp()))
            .collect();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        sorted.truncate(k);
        let mut missing = f64::from(top_p) * sorted.iter().map(|entry| entry.1).sum::<f64>();
        let mut expected = BTreeSet::new();
        for &(token, weight) in &sorted {
            if missing > 0.0 && weight >= f64::from(min_p) * sorted[0].1 {
                expected.insert(token);
            }
            missing -= weight;
        }

        let mut candidates = Candidates::top_k(&logits, logits[sorted[0].0 as usize], k);
        candidates.top_p_and_min_p(top_p, min_p);
        let kept: BTreeSet<_> = candidates.weights(1.0).map(|(token, _)| token).collect();
        assert_eq!(kept, expected);
    }
}

#[test]
fn a_draw_depends_on_the_seed_and_position_alone() {
    let logits = [0.0; 1000];
    let forwards = draws(UNFILTERED, &logits, 20);
    let sampler = Sampler::new(UNFILTERED).unwrap();
    for position in (0..20).rev() {
        assert_eq!(
            sampler.sample(&logits, position).unwrap(),
            forwards[position]
        );
    }
    let next_seed = draws(
        SamplerOptions {
            seed: 8,
            ..UNFILTERED
        },
        &logits,
        20,
    );
    assert!(
        next_seed
            .iter()
            .filter(|token| forwards.contains(token))
            .count()
            < 4
    );
}

#[test]
fn a_token_at_minus_infinity_is_never_drawn() {
    let logits = [f32::NEG_INFINITY, -1e30, f32::NEG_INFINITY];
    assert_eq!(draws(UNFILTERED, &logits, 50), [1; 50]);
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let broken: [&[f32]; 4] = [
        &[9.0, f32::NAN],
        &[0.0, f32::INFINITY],
        &[f32::NEG_INFINITY],
        &[],
    ];
    for temperature in [0.0, 1.0] {
        let sampler = Sampler::new(SamplerOptions {
            temperature,
            ..UNFILTERED
        })
        .unwrap();
        assert!(
            broken
                .iter()
                .all(|logits| sampler.sample(logits, 0).is_err())
        );
    }
}

#[test]
fn a_setting_out_of_range_is_named() {
    let error = |change: fn(&mut SamplerOptions)| {
        let mut options = SamplerOptions::default();
        change(&mut options);
        Sampler::new(options).err().unwrap().to_string()
    };
    assert_eq!(error(|o| o.top_p = 1.5), "top-p cannot be 1.5; use 0 to 1");
    assert!(error(|o| o.min_p = f32::NAN).starts_with("min-p"));
    assert!(error(|o| o.temperature = -1.0).contains("temperature"));
    assert!(error(|o| o.temperature = f32::INFINITY).contains("temperature"));
}
