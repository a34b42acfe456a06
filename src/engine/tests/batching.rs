use super::*;

#[test]
fn a_request_gives_the_same_alone_in_a_crowd_and_from_the_cache() {
    for name in MODELS {
        let lengths = [1, 63, 64, 65, 150, 7];
        let requests = lengths.map(|len| request(&random_tokens(len as u64, len), 5, 20));
        let mut oracle = Oracle::new(name);
        let expected = requests.each_ref().map(|it| oracle.answer(it));
        let mut settings = settings(4);
        settings.sizes.pool = Some(4 * CONTEXT);
        let engine = start(model(name), settings);
        for (answer, expected) in ask_together(&engine, &requests).iter().zip(&expected) {
            assert_eq!(answer.tokens, *expected, "{name}");
            assert_eq!(answer.finish().reason, Reason::Limit);
        }
        assert!(
            engine.stats().steps < 60,
            "{name}: 120 tokens share their steps"
        );
        for ((request, expected), len) in requests.iter().zip(&expected).zip(lengths) {
            let answer = ask(&engine, request);
            assert_eq!(answer.tokens, *expected, "{name}");
            assert!(
                answer.finish().usage.cached + 8 >= len,
                "{name}: {answer:?}"
            );
        }
        assert_no_leak(&engine);
    }
}

#[test]
fn preemption_changes_nothing_whether_the_state_is_kept_or_computed_again() {
    for (name, host_cache) in MODELS[..7].iter().flat_map(|&it| [(it, 0), (it, 1 << 26)]) {
        let requests = [1, 2, 3, 4].map(|seed| request(&random_tokens(seed, 90), seed, 170));
        let engine = start(
            model(name),
            EngineSettings {
                host_cache,
                ..settings(4)
            },
        );
        let mut oracle = Oracle::new(name);
        for (answer, request) in ask_together(&engine, &requests).iter().zip(&requests) {
            assert_eq!(answer.tokens, oracle.answer(request), "{name}");
        }
        assert!(engine.stats().preemptions > 0, "{name}");
        assert_no_leak(&engine);
    }
}

#[test]
fn a_next_turn_computes_only_its_new_tokens() {
    for name in MODELS {
        let (engine, mut oracle) = (start(model(name), settings(1)), Oracle::new(name));
        let (mut history, mut known) = (Vec::new(), 0);
        for turn in 0..4 {
            history.extend(random_tokens(turn, 45));
            let request = request(&history, turn, 30);
            let answer = ask(&engine, &request);
            assert_eq!(answer.tokens, oracle.answer(&request), "{name}");
            assert_eq!(answer.finish().usage.cached, known, "{name}");
            history.extend(answer.tokens.iter().map(|&(token, _)| token));
            // The last token was sampled, and not yet read.
            known = history.len() - 1;
        }
    }
}

#[test]
fn an_evicted_prefix_comes_back_from_host_memory() {
    for name in MODELS {
        let engine = start(model(name), settings(1));
        let shared = random_tokens(0, 380);
        let asking = |seed| request(&[shared.clone(), random_tokens(seed, 30)].concat(), seed, 5);
        ask(&engine, &asking(1));
        ask(&engine, &request(&random_tokens(9, 500), 9, 5));
        assert!(engine.stats().host_bytes > 0, "{name}");
        let answer = ask(&engine, &asking(2));
        assert_eq!(
            answer.tokens,
            Oracle::new(name).answer(&asking(2)),
            "{name}"
        );
        assert!(
            answer.finish().usage.cached >= 410 - 128,
            "{name}: {answer:?}"
        );
        // By now the place where they part is known.
        assert_eq!(
            ask(&engine, &asking(3)).finish().usage.cached,
            380,
            "{name}"
        );
        let uncached = Request {
            no_cache: true,
            ..asking(3)
        };
        assert_eq!(ask(&engine, &uncached).finish().usage.cached, 0);
    }
}

#[test]
fn choices_read_their_prompt_once_and_have_consecutive_seeds() {
    for name in MODELS {
        let (engine, prompt) = (start(model(name), settings(3)), random_tokens(1, 200));
        let four = Request {
            choices: 4,
            ..request(&prompt, 7, 12)
        };
        let (answers, mut oracle) = (ask_together(&engine, &[four]), Oracle::new(name));
        assert_eq!(answers.len(), 4);
        // State that cannot go back has a checkpoint 8 tokens before the end, where the choices
        // that wait start. One that starts later may find all but the last token.
        let least = if oracle.runtime.forgets() { 192 } else { 199 };
        for (seed, answer) in (7..).zip(&answers) {
            assert_eq!(
                answer.tokens,
                oracle.answer(&request(&prompt, seed, 12)),
                "{name}"
            );
            let expected = if seed == 7 { 0..=0 } else { least..=199 };
            let cached = answer.finish().usage.cached;
            assert!(expected.contains(&cached), "{name}: {cached}");
        }
        assert_no_leak(&engine);
    }
}

#[test]
fn a_long_prompt_does_not_stall_a_stream() {
    let engine = start(model("llama"), settings(2));
    let (sender, log) = mpsc::channel();
    let paused = pause(&engine);
    let _tickets = [400, 3].map(|len| {
        let sender = sender.clone();
        let sink = move |event| {
            if let Event::Output { .. } = event {
                sender.send(len).unwrap();
            }
        };
        engine
            .generate(request(&random_tokens(0, len), 1, 5), sink)
            .unwrap()
    });
    drop((paused, sender));
    assert_eq!(Vec::from_iter(log)[..6], [3, 3, 3, 3, 3, 400]);
}

#[test]
fn a_storm_with_too_few_pages_leaks_none_and_keeps_to_its_memory() {
    for name in ["llama", "gemma3", "qwen35"] {
        let host_cache = 600_000;
        let engine = start(
            model(name),
            EngineSettings {
                host_cache,
                ..settings(6)
            },
        );
        let (mut rng, mut oracle) = (fastrand::Rng::with_seed(3), Oracle::new(name));
        for _ in 0..6 {
            let paused = pause(&engine);
            let mut streams = Vec::new();
            for _ in 0..16 {
                let mut prompt = random_tokens(rng.u64(..3), rng.usize(1..250));
                prompt.extend(random_tokens(rng.u64(..), rng.usize(..40)));
                let request = request(&prompt, rng.u64(..), rng.usize(..60));
                streams.push((engine.stream(request.clone()).unwrap(), request));
            }
            drop(paused);
            for (mut stream, request) in streams {
                if rng.u8(..3) == 0 {
                    stream.nth(rng.usize(..8));
                    stream.ticket.cancel();
                    stream.for_each(drop);
                } else {
                    let answer = collect(stream).unwrap().remove(0);
                    assert_eq!(answer.tokens, oracle.answer(&request), "{name}");
                }
            }
            assert!(engine.stats().host_bytes <= host_cache, "{name}");
        }
        assert_no_leak(&engine);
    }
}
