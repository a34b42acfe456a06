use kiln_formats::gguf::Metadata;

use super::*;

/// Runs `count` mutants, of which at least the given percentages have to be parsed and used.
fn survives(target: &Target, count: usize, [parsed, used]: [usize; 2]) {
    // A sample, since making the seeds would otherwise take most of the time.
    let seeds = target.seeds(&Vec::from_iter(MODELS.iter().step_by(9).cloned()));
    let mut reached = Vec::new();
    for (index, seed) in seeds.iter().cycle().take(count).enumerate() {
        let mut input = seed.clone();
        mutate(&mut input, index as u64);
        assert_ne!(input, *seed);
        let outcome = std::panic::catch_unwind(|| target.run(&input));
        reached.push(outcome.unwrap_or_else(|_| panic!("mutant {index} of {}", target.name)));
    }
    let share = |stage| 100 * reached.iter().filter(|&&it| it >= stage).count() / count;
    let shares = [Reached::Parsed, Reached::Used].map(share);
    assert!(shares[0] >= parsed && shares[1] >= used, "{shares:?}");
}

#[test]
fn a_mutated_gguf_runs_or_is_refused() {
    survives(&GGUF, 300, [12, 8]);
}

#[test]
fn a_mutated_plan_runs_or_is_refused() {
    survives(&PLAN, 300, [12, 12]);
}

#[test]
fn a_mutated_graph_runs_or_is_refused() {
    survives(&IR, 300, [20, 15]);
}

#[test]
fn a_mutated_state_is_continued_or_refused() {
    survives(&STATE, 150, [20, 10]);
}

#[test]
fn a_mutated_grammar_is_followed_or_refused() {
    survives(&GBNF, 300, [25, 25]);
}

#[test]
fn a_mutated_schema_is_followed_and_only_a_strict_one_is_refused() {
    survives(&SCHEMA, 400, [40, 30]);
}

#[test]
fn a_mutated_reply_reads_the_same_however_it_is_cut() {
    survives(&CALLS, 1000, [100, 50]);
}

#[test]
fn a_mutated_modelfile_renders_or_is_refused() {
    survives(&SETTINGS, 400, [40, 15]);
}

#[test]
fn a_mutated_picture_or_sound_is_read_or_refused() {
    survives(&MEDIA, 200, [60, 5]);
}

#[test]
fn a_mutated_projector_runs_or_is_refused() {
    survives(&PROJECTOR, 400, [4, 3]);
}

#[test]
fn a_projector_with_any_count_at_an_extreme_runs_or_is_refused() {
    let mut outcomes = Vec::new();
    for seed in PROJECTOR.seeds(&[]).iter().filter(|seed| seed[0] != 0) {
        let keys = Metadata::decode(&seed[1..], Path::new("seed")).unwrap();
        let counts = keys
            .iter()
            .filter(|(key, _)| matches!(keys.get::<u32>(key), Ok(Some(_))));
        for (key, _) in
            counts.filter(|(key, _)| key.starts_with("clip.") && !key.ends_with("_length"))
        {
            for count in [0, 7, 1 << 14] {
                let mut changed = keys.clone();
                changed.set(key, count as u32);
                outcomes.push(PROJECTOR.run(&[&seed[..1], &changed.encode()].concat()));
            }
        }
    }
    assert!(outcomes.contains(&Reached::Used) && outcomes.contains(&Reached::Nothing));
}

#[cfg(feature = "server")]
#[test]
fn mutated_replies_are_parsed_for_the_page() {
    survives(&MARKDOWN, 1000, [100, 30]);
}

#[cfg(feature = "server")]
#[test]
fn a_mutated_line_of_a_batch_is_read_or_refused() {
    survives(&BATCH, 1000, [15, 10]);
}
