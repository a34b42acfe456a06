use kiln_backend::conformance::RunStep;
use kiln_backend::{
    Backend, CheckedStep, Inbound, Outputs, Place, Readback, Segment, StepLimits, TopEntry,
};
use kiln_cpu::{Cpu, CpuDevice};
use kiln_ir::Value;
use kiln_text::Grammar;

use super::*;

/// The CPU, which gives only the top k of each row as a GPU does, and goes wrong on demand.
struct Mock {
    cpu: Cpu,
    logits: Value,
    step: Option<CheckedStep>,
    rows: Vec<f32>,
    top_k: Vec<TopEntry>,
}

const LOSES_THE_DEVICE: u32 = 5;
const PANICS: u32 = 6;
const GIVES_NAN: u32 = 7;

impl Backend for Mock {
    fn limits(&self) -> &StepLimits {
        self.cpu.limits()
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn submit_segment(&mut self, step: &CheckedStep, _: &Segment, _: Inbound) -> Result<(), Error> {
        assert!(self.step.replace(step.clone()).is_none());
        Ok(())
    }

    fn wait(&mut self) -> Result<Outputs<'_>, Error> {
        let Some(step) = self.step.take() else {
            return Ok(Outputs::default());
        };
        let prompts = step.sequences.iter().filter(|it| it.position == 0);
        let first: Vec<_> = prompts.map(|it| step.tokens[it.rows.start]).collect();
        assert!(!first.contains(&PANICS));
        if first.contains(&LOSES_THE_DEVICE) {
            return Err(Error::Device("the device is lost".into()));
        }
        self.rows = self.cpu.run(&step)?;
        if first.first() == Some(&GIVES_NAN) {
            self.rows[100] = f32::NAN;
        }
        let Some(k) = step.top_k else {
            return Ok(Outputs(vec![(self.logits, Readback::Rows(&self.rows))]));
        };
        let top_k = self.rows.chunks(384).flat_map(|row| {
            let entries = (0..)
                .zip(row)
                .map(|(index, &number)| TopEntry { index, number });
            let mut entries: Vec<_> = entries.collect();
            entries.sort_by(|a, b| b.number.total_cmp(&a.number));
            entries.into_iter().take(k)
        });
        self.top_k = top_k.collect();
        Ok(Outputs(vec![(self.logits, Readback::TopK(&self.top_k))]))
    }

    fn read(&mut self, _: Value) -> Result<&[f32], Error> {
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

fn mocked(settings: EngineSettings) -> Engine {
    let load = |model: &_, sizes: &_, _: &dyn kiln_base::progress::Progress| {
        Runtime::load_with(model, sizes, |program, weights, capacity| {
            let cpu = CpuDevice::new(cpu::CpuOptions::with_threads(1))
                .load(program, weights, capacity)?;
            let (logits, (step, rows, top_k)) =
                (program.graph.outputs()[0].value, Default::default());
            Ok(Box::new(Mock {
                cpu,
                logits,
                step,
                rows,
                top_k,
            }))
        })
    };
    Engine::start_with(model("llama"), settings, String::new(), load, &Silent).unwrap()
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
        EngineSettings {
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
