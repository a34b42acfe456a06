use kiln_text::Grammar;

use super::*;

/// Greedy, seeded, with a sampler that has state, and under a grammar.
pub fn requests() -> Vec<Request> {
    // The repeats give the lookup something to find.
    let prompt = random_tokens(1, 20).repeat(3);
    let with = |change: fn(&mut Request)| {
        let mut request = request(&prompt, 11, 90);
        change(&mut request);
        request
    };
    vec![
        with(|it| (it.sampling.temperature, it.sampling.repeat_penalty) = (Some(0.0), None)),
        with(|_| {}),
        with(|it| (it.sampling.mirostat, it.sampling.dry_multiplier) = (Some(2), Some(0.5))),
        with(|it| {
            it.grammar = Some(Grammar::Regex("([ab]{2}, then the same; ){4}".into()));
            (it.sampling.n_probs, it.sampling.ignore_eos) = (None, None);
        }),
        // With two tokens to choose from, a guess is often right, and often wrong.
        with(|it| it.grammar = Some(Grammar::Regex("[01]{200}".into()))),
    ]
}

/// The tokens drafted and accepted.
fn check(name: &str, draft: Option<&str>) -> (u64, u64) {
    let speculation = Speculation {
        lookup: draft.is_none(),
        most: 5,
        least: 5,
    };
    let engine = start(
        OpenedModel {
            draft: draft.map(compiled),
            ..model(name)
        },
        EngineSettings {
            speculation,
            ..settings(2)
        },
    );
    let mut oracle = Oracle::new(name);
    // The second round starts from the state that drafts have left in the cache.
    for request in [requests(), requests()].concat() {
        assert_eq!(
            ask(&engine, &request).tokens,
            oracle.answer(&request),
            "{name}"
        );
    }
    let stats = engine.stats();
    // Three replies take turns at two slots, and one of them ends early.
    let mut together = requests()[..3].to_vec();
    together[1].max_tokens = Some(30);
    for (answer, request) in ask_together(&engine, &together).iter().zip(&together) {
        assert_eq!(answer.tokens, oracle.answer(request), "{name}");
        let usage = answer.finish().usage;
        assert!(draft != Some(name) || (usage.drafted > 10 && usage.accepted == usage.drafted));
    }
    assert_no_leak(&engine);
    (stats.drafted_tokens, stats.accepted_tokens)
}

#[test]
fn lookup_leaves_the_text_as_it_is() {
    for name in MODELS {
        let (drafted, accepted) = check(name, None);
        assert!(
            0 < accepted && accepted < drafted,
            "{name}: {accepted} of {drafted}"
        );
    }
}

#[test]
fn a_draft_model_leaves_the_text_as_it_is() {
    for (name, draft) in MODELS.into_iter().zip(MODELS.into_iter().rev()) {
        let (drafted, accepted) = check(name, Some(draft));
        assert!(accepted < drafted, "{name}: {accepted} of {drafted}");
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    for name in MODELS {
        let (drafted, accepted) = check(name, Some(name));
        assert!(
            drafted > 300 && accepted == drafted,
            "{name}: {accepted} of {drafted}"
        );
    }
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let mut draft = compiled("llama");
    let mut tokens = kiln_formats::gguf::StringArray::default();
    (0..384).for_each(|id| tokens.push(format!("<{id}>").as_bytes()));
    (Arc::make_mut(&mut draft.metadata)).set(
        "tokenizer.ggml.tokens",
        kiln_formats::gguf::MetadataValue::StringArray(tokens),
    );
    let model = OpenedModel {
        draft: Some(draft),
        ..model("llama")
    };
    let error = Engine::start(model, settings(1), one_thread(), &Silent)
        .err()
        .unwrap();
    assert!(error.to_string().contains("another vocabulary"));
}

#[test]
fn tokens_that_a_grammar_forces_share_a_step() {
    let engine = start(model("llama"), settings(1));
    let mut request = requests().remove(3);
    let answer = ask(&engine, &request);
    assert_eq!(answer.text.matches(", then the same; ").count(), 4);
    assert!(answer.finish().conforms && answer.finish().reason == Reason::EndOfTurn);
    let steps = engine.stats().steps as usize;
    assert!(
        steps < answer.tokens.len() * 2 / 3,
        "{steps} steps for {answer:?}"
    );

    request.max_tokens = Some(7);
    let cut = ask(&engine, &request);
    assert_eq!(cut.tokens, answer.tokens[..7]);
    assert!(!cut.finish().conforms && cut.finish().reason == Reason::Limit);

    (request.max_tokens, request.stop) = (None, vec!["n the".into()]);
    let stopped = ask(&engine, &request);
    assert_eq!(stopped.text, answer.text[.."ab, the".len()]);
    assert!(!stopped.finish().conforms);
    assert_eq!(stopped.finish().reason, Reason::StopString("n the".into()));
}
