use kiln_backend::{Backend, Place, Scored};
use kiln_cpu::Cpu;
use kiln_ir::Step;
use kiln_text::Grammar;

use super::*;

/// The CPU, which gives only the best of each row as a GPU does, and goes wrong on demand.
struct Mock {
    cpu: Cpu,
    rows: Vec<f32>,
    best: Vec<Scored>,
}

const LOSES_THE_DEVICE: u32 = 5;
const PANICS: u32 = 6;
const GIVES_NAN: u32 = 7;

impl Backend for Mock {
    fn bounds(&self) -> Bounds {
        self.cpu.bounds()
    }

    fn run(&mut self, step: &Step) -> Result<&[f32], Error> {
        let prompts = step.sequences.iter().filter(|it| it.position == 0);
        let first: Vec<_> = prompts.map(|it| step.tokens[it.rows.start]).collect();
        assert!(!first.contains(&PANICS));
        if first.contains(&LOSES_THE_DEVICE) {
            return Err(Error::Device("the device is lost".into()));
        }
        self.rows = self.cpu.run(step)?.to_vec();
        if first.first() == Some(&GIVES_NAN) {
            self.rows[100] = f32::NAN;
        }
        Ok(&self.rows)
    }

    fn run_best(&mut self, step: &Step, count: usize) -> Result<Scores<'_>, Error> {
        let best = self.run(step)?.chunks(384).flat_map(|row| {
            let scored = (0..)
                .zip(row)
                .map(|(token, &logit)| Scored { token, logit });
            let mut scored: Vec<_> = scored.collect();
            scored.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            scored.into_iter().take(count)
        });
        self.best = best.collect();
        Ok(Scores::Best(&self.best))
    }

    fn rows(&mut self) -> Result<&[f32], Error> {
        Ok(&self.rows)
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<(), Error> {
        self.cpu.save(place, out)
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<(), Error> {
        self.cpu.restore(place, bytes)
    }

    fn state_layout(&self) -> String {
        self.cpu.state_layout()
    }
}

fn mocked(settings: Settings) -> Engine {
    let load = |model: &_, sizes: &_| {
        let runtime = Runtime::load_with(model, sizes, |program, weights, capacity| {
            let cpu = Cpu::load(cpu::CpuOptions::with_threads(1), program, weights, capacity)?;
            let (rows, best) = Default::default();
            Ok(Box::new(Mock { cpu, rows, best }))
        });
        runtime.map(|it| (it, String::new()))
    };
    Engine::start(model("llama"), settings, load).unwrap()
}

#[test]
fn the_best_of_each_row_give_what_whole_rows_give() {
    let mut requests = [1, 2, 3].map(|seed| request(&random_tokens(seed, 9), seed, 30));
    requests
        .iter_mut()
        .for_each(|it| it.sampling.n_probs = None);
    requests[1].sampling.top_k = Some(3);
    requests[2].grammar = Some(Grammar::Regex("[0-9]{40}".into()));
    let mut oracle = Oracle::new("llama");
    for (answer, request) in ask_together(&mocked(settings(3)), &requests)
        .iter()
        .zip(&requests)
    {
        assert_eq!(answer.tokens, oracle.answer(request));
    }
}

#[test]
fn a_failure_ends_every_request_and_stays_visible() {
    for (token, cause) in [
        (LOSES_THE_DEVICE, "the device is lost"),
        (PANICS, "fault of its own"),
    ] {
        let engine = mocked(settings(2));
        let paused = pause(&engine);
        let streams = [9, token, 9].map(|first| engine.stream(request(&[first], 1, 9)).unwrap());
        drop(paused);
        for stream in streams {
            assert!(collect(stream).unwrap_err().to_string().contains(cause));
        }
        assert!(engine.failure().unwrap().to_string().contains(cause));
        assert!(matches!(
            engine.stream(request(&[9], 1, 9)),
            Err(Refusal::Failed(_))
        ));
        assert_eq!((engine.stats().failed, engine.stats().running), (3, 0));
    }
}

#[test]
fn logits_that_are_not_numbers_fail_only_their_request() {
    let engine = mocked(settings(2));
    let paused = pause(&engine);
    let [bad, good] = [GIVES_NAN, 9].map(|first| engine.stream(request(&[first], 1, 9)).unwrap());
    drop(paused);
    assert!(collect(bad).is_err());
    assert_eq!(collect(good).unwrap()[0].tokens.len(), 9);
    assert_no_leak(&engine);
}

#[test]
fn a_full_queue_refuses_and_cancelling_frees_its_places() {
    let engine = start(
        model("llama"),
        Settings {
            queue: 2,
            ..settings(1)
        },
    );
    let endless = Request {
        overflow: Some(Overflow::Shift { keep: None }),
        ..request(&[9], 1, usize::MAX)
    };
    let mut streams = [(); 3].map(|()| engine.stream(endless.clone()).unwrap());
    assert!(matches!(engine.stream(endless), Err(Refusal::QueueFull)));
    streams[0]
        .find(|event| matches!(event, Event::Output { .. }))
        .unwrap();
    for stream in streams.into_iter().rev() {
        stream.ticket.cancel();
        assert_eq!(
            collect(stream).unwrap()[0].finish().reason,
            Reason::Cancelled
        );
    }
    assert_eq!(engine.stats().cancelled, 3);
    assert_no_leak(&engine);
}

#[test]
fn dropping_the_engine_ends_its_requests() {
    let endless = Request {
        overflow: Some(Overflow::Shift { keep: None }),
        ..request(&[9], 1, usize::MAX)
    };
    let stream = start(model("llama"), settings(1)).stream(endless).unwrap();
    assert!(
        collect(stream)
            .unwrap_err()
            .to_string()
            .contains("unloaded")
    );
}

#[test]
fn a_bad_request_is_refused_by_its_field_and_takes_no_place() {
    let engine = start(model("llama"), settings(1));
    let field_of = |change: fn(&mut Request)| {
        let mut request = request(&[9], 1, 1);
        change(&mut request);
        match engine.stream(request) {
            Err(Refusal::Invalid { field, .. }) => field,
            _ => "",
        }
    };
    assert_eq!(
        field_of(|it| it.prompt = Prompt::Tokens(vec![384])),
        "prompt"
    );
    assert_eq!(
        field_of(|it| it.prompt = Prompt::Tokens(Vec::new())),
        "prompt"
    );
    assert_eq!(
        field_of(|it| it.prompt = Prompt::Chat(Default::default())),
        "messages"
    );
    assert_eq!(field_of(|it| it.sampling.top_p = Some(2.0)), "sampling");
    assert_eq!(
        field_of(|it| it.grammar = Some(Grammar::Regex("(".into()))),
        "grammar"
    );
    assert_eq!(field_of(|it| it.choices = usize::MAX), "n");
    assert_eq!(field_of(|it| it.stop = vec!["a".repeat(2000)]), "stop");
    assert_no_leak(&engine);
}
