//! What a request can ask for besides sampling: scores of its prompt, and control over its end.

use super::*;

#[test]
fn a_prompt_s_scores_are_those_of_a_bare_loop_in_any_company() {
    for (name, scoring_rows) in [("llama", 0), ("llama", 16), ("gemma3", 16), ("qwen35", 5)] {
        let (mut oracle, prompt) = (Oracle::new(name), random_tokens(1, 200));
        let (mut sequence, mut expected) = (oracle.runtime.begin().unwrap(), Vec::new());
        let score = |row: &[f32]| {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            expected.push(f64::from(row[prompt[expected.len() + 1] as usize]) - total.ln());
            Ok(())
        };
        oracle
            .runtime
            .feed(Feed::new(&mut sequence, &prompt[..199], 199), score)
            .unwrap();
        oracle.runtime.end(sequence);

        let engine = start(
            model(name),
            EngineSettings {
                scoring_rows,
                ..settings(3)
            },
        );
        // The prefix cache has the prompt, and has no logits for it.
        ask(&engine, &request(&prompt, 1, 1));
        let scored = |most| Request {
            scores_prompt: true,
            ..request(&prompt, 2, most)
        };
        let requests = [
            request(&random_tokens(3, 250), 3, 120),
            scored(4),
            scored(0),
        ];
        let answers = ask_together(&engine, &requests);
        for (answer, request) in answers.iter().zip(&requests) {
            assert_eq!(answer.tokens, oracle.answer(request), "{name}");
        }
        for scores in answers[1..].iter().map(|answer| &answer.prompt_scores) {
            let errors = scores
                .iter()
                .zip(&expected)
                .map(|(&a, b)| (f64::from(a) - b).abs());
            assert!(
                scores.len() == 199 && errors.fold(0.0, f64::max) < 1e-4,
                "{name}"
            );
        }
        assert_no_leak(&engine);
    }
}

#[test]
fn stop_tokens_and_strings_end_a_reply_only_once_it_is_long_enough() {
    let engine = start(model("llama"), settings(1));
    let mut plain = request(&[9], 1, 30);
    // Nothing but the bias decides: the first token is always the best, and the second the next best.
    let [best, next] =
        ["a", "b"].map(|it| engine.tokenizer().encode_fragment(it.as_bytes()).unwrap()[0]);
    plain.sampling.temperature = Some(0.0);
    plain.sampling.logit_bias =
        sample::LogitBias::from_flags(&[format!("{best}+90"), format!("{next}+60")]);
    let ids = |answer: &Answer| Vec::from_iter(answer.tokens.iter().map(|&(token, _)| token));
    for min_tokens in [0, 3] {
        let answer = ask(
            &engine,
            &Request {
                min_tokens,
                stop_tokens: vec![best],
                ..plain.clone()
            },
        );
        assert_eq!(
            (ids(&answer), &answer.finish().reason),
            (vec![next; min_tokens], &Reason::EndOfTurn)
        );
        let answer = ask(
            &engine,
            &Request {
                min_tokens,
                stop: vec!["a".into()],
                ..plain.clone()
            },
        );
        assert_eq!(answer.text.trim(), "a".repeat(min_tokens));
        assert_eq!(answer.finish().reason, Reason::StopString("a".into()));
    }
}
