//! One caller does not hold up another, and what keeps them apart changes no text.

use std::time::Instant;

use kiln_base::Cause;
use kiln_text::Grammar;

use super::*;
use crate::job::{DrawRequest, JobSampler};
use crate::step_logits::StepLogits;

#[test]
fn a_newcomer_goes_before_the_choices_of_an_earlier_request() {
    for name in ["llama", "qwen35"] {
        let (engine, mut oracle) = (
            start(
                model(name),
                EngineSettings {
                    queue: 0,
                    ..settings(3)
                },
            ),
            Oracle::new(name),
        );
        let (prompt, newcomer) = (random_tokens(1, 9), request(&[9, 10], 1, 3));
        let crowd = Request {
            choices: 6,
            ..request(&prompt, 20, 30)
        };
        // The newcomer arrives while the crowd has every seat, and more than fills the queue.
        let (sender, streams) = mpsc::channel();
        let (handle, late, mut finished) = (engine.clone(), newcomer.clone(), 0);
        let (mut late_stream, (forward, events)) = (None, mpsc::channel());
        let sink = move |event: Event| {
            match event {
                Event::Output { .. } if finished == 0 && late_stream.is_none() => {
                    late_stream = Some(handle.stream(late.clone()).unwrap());
                }
                Event::Finished { .. } => {
                    finished += 1;
                    let so_far = late_stream
                        .take()
                        .map(|it| Vec::from_iter(it.events.try_iter()));
                    so_far
                        .into_iter()
                        .for_each(|events| sender.send(events).unwrap());
                }
                _ => {}
            }
            forward.send(event).unwrap();
        };
        let ticket = engine.generate(crowd, sink).unwrap();
        let answers = collect(Stream { ticket, events }).unwrap();
        let so_far = streams.recv().unwrap();
        assert!(
            matches!(so_far.last(), Some(Event::Finished { .. })),
            "{name}: {so_far:?}"
        );
        for (seed, answer) in (20..).zip(answers) {
            assert_eq!(
                answer.tokens,
                oracle.answer(&request(&prompt, seed, 30)),
                "{name}"
            );
        }
        assert_eq!(engine.stats().preemptions, 1);
        assert_no_leak(&engine);
    }
}

#[test]
fn callers_take_turns_when_no_crowd_has_a_seat_to_spare() {
    // There is one seat; or a seat for each crowd; or the newcomer needs nearly all of the pages.
    for (seats, crowds, prompt_len) in [(1, 1, 2), (3, 3, 2), (3, 1, 490)] {
        let (engine, (sender, ended)) = (start(model("llama"), settings(seats)), mpsc::channel());
        let crowd = |seed| Request {
            choices: 6,
            ..request(&random_tokens(seed, 250), seed, 9)
        };
        let crowd = |seed| {
            if prompt_len > 2 {
                crowd(seed)
            } else {
                Request {
                    prompt: Prompt::Tokens(vec![9]),
                    ..crowd(seed)
                }
            }
        };
        let requests = (0..crowds)
            .map(crowd)
            .chain([request(&random_tokens(9, prompt_len), 1, 1)]);
        let paused = pause(&engine);
        let submit = |(caller, request)| {
            let sender = sender.clone();
            let sink = move |event| {
                if let Event::Finished { .. } = event {
                    sender.send(caller).unwrap();
                }
            };
            engine.generate(request, sink).unwrap()
        };
        let _tickets = Vec::from_iter((0..).zip(requests).map(submit));
        drop((paused, sender));
        let place = Vec::from_iter(ended)
            .into_iter()
            .position(|caller: u64| caller == crowds);
        assert!(
            place.unwrap() <= seats,
            "{place:?} with {seats} seats and {crowds} crowds"
        );
    }
}

#[test]
fn a_caller_that_does_not_read_is_paused_and_gives_up_its_seat() {
    let (engine, caller) = (start(model("llama"), settings(1)), Caller::metered());
    let mut slow = Request {
        choices: 4,
        caller: Some(caller.clone()),
        ..request(&[9], 1, 500)
    };
    slow.sampling.n_probs = Some(100);
    let Stream { ticket, events } = engine.stream(slow).unwrap();
    // The only seat is the slow caller's, so this ends either when that is done or when it pauses.
    let _ = std::iter::repeat_with(|| ask(&engine, &request(&[10], 2, 1)))
        .find(|_| engine.stats().preemptions > 0 || engine.stats().generated_tokens >= 2000);
    let generated = engine.stats().generated_tokens;
    assert_eq!(ask(&engine, &request(&[10], 2, 5)).tokens.len(), 5);
    assert!(
        generated < 1500 && engine.stats().generated_tokens == generated + 5,
        "{generated}"
    );

    let (forward, read) = mpsc::channel();
    for event in events {
        caller.consume(&event);
        forward.send(event).unwrap();
    }
    drop(forward);
    let mut oracle = Oracle::new("llama");
    for (seed, answer) in (1..).zip(
        collect(Stream {
            ticket,
            events: read,
        })
        .unwrap(),
    ) {
        assert_eq!(answer.tokens, oracle.answer(&request(&[9], seed, 500)));
    }
    assert_no_leak(&engine);
}

fn ambiguous_grammar() -> Grammar {
    Grammar::Gbnf("root ::= list \"#\"\nlist ::= list \" \"? list | [a-zA-Z]+".into())
}

#[test]
fn a_grammar_that_misses_its_deadline_gives_the_same_tokens_later() {
    let asked = Request {
        grammar: Some(ambiguous_grammar()),
        ..request(&[9], 3, 12)
    };
    let mut oracle = Oracle::new("llama");
    let expected = Vec::from_iter(oracle.answer(&asked).into_iter().map(|(token, _)| token));
    let Oracle {
        mut runtime,
        tokenizer,
    } = oracle;
    let constraint = Grammars::new(tokenizer.clone())
        .compile(&ambiguous_grammar())
        .unwrap();
    let sampler = Sampler::new(&asked.sampling, &tokenizer, Some(constraint)).unwrap();
    let (mut sampler, mut sequence) = (JobSampler::new(sampler), runtime.begin().unwrap());
    let (mut tokens, mut late) = (vec![9], 0);
    while tokens.len() <= expected.len() {
        let (position, last) = (tokens.len(), &tokens[tokens.len() - 1..]);
        runtime
            .submit(&mut [Feed::new(&mut sequence, last, 1)], Default::default())
            .unwrap();
        let mut rows = StepLogits::wait(&mut runtime, 1, false).unwrap();
        let request = || DrawRequest {
            position,
            ..DrawRequest::default()
        };
        let mut draw = sampler
            .sample(&mut rows, 0, &tokens, request, Instant::now())
            .unwrap();
        late += usize::from(sampler.is_pending());
        while draw.is_none() {
            std::thread::yield_now();
            draw = sampler.poll().unwrap();
        }
        tokens.push(draw.unwrap().choice.token);
    }
    assert!(
        tokens[1..] == expected && late > 0,
        "{tokens:?}, of which {late} were late"
    );
}

#[test]
fn a_slow_grammar_in_a_crowd_with_too_few_pages_changes_no_text() {
    let mut requests = [1, 2, 3, 4].map(|seed| request(&random_tokens(seed, 120), seed, 90));
    for request in &mut requests[2..] {
        (request.grammar, request.max_tokens) = (Some(ambiguous_grammar()), Some(20));
    }
    let (engine, mut oracle) = (start(model("llama"), settings(4)), Oracle::new("llama"));
    for (answer, request) in ask_together(&engine, &requests).iter().zip(&requests) {
        assert_eq!(answer.tokens, oracle.answer(request));
    }
    assert_no_leak(&engine);
}

#[test]
fn a_file_that_is_written_to_fails_its_engine_rather_than_give_a_mixed_answer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("copy.gguf");
    std::fs::copy(data("zoo/llama.gguf"), &path).unwrap();
    let compiled = Compiled::new(Gguf::open(&path).unwrap(), true).unwrap();
    let engine = start(
        OpenedModel {
            compiled,
            ..model("llama")
        },
        settings(1),
    );
    ask(&engine, &request(&[9], 1, 2));
    let mut file = std::fs::File::options().append(true).open(&path).unwrap();
    std::io::Write::write_all(&mut file, b"more").unwrap();
    let error = collect(engine.stream(request(&[9], 1, 2)).unwrap()).unwrap_err();
    assert_eq!(error.cause(), Some(&Cause::FileChanged { path }));
}

#[test]
fn a_huge_prompt_is_refused_with_an_estimate_of_its_length() {
    let (engine, text) = (
        start(model("llama"), settings(1)),
        "12 345 ".repeat(1 << 19),
    );
    let sample = engine
        .encode(&Prompt::Text(text[..7 << 10].into()))
        .unwrap()
        .len()
        << 9;
    let huge = Request {
        prompt: Prompt::Text(text),
        ..Request::default()
    };
    let Err(Refusal::Overflow {
        prompt, context, ..
    }) = engine.stream(huge)
    else {
        panic!("it was not refused as too long");
    };
    // An exact count would mean that all of it had been tokenized.
    let exact = engine
        .encode(&Prompt::Text("12 345 ".repeat(1 << 19)))
        .unwrap()
        .len();
    assert_ne!(prompt, exact);
    assert!(
        context == CONTEXT && prompt.abs_diff(sample) < sample / 50,
        "{prompt} for {sample}"
    );
}
