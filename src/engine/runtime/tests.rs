use std::path::Path;

use kiln_formats::gguf::Gguf;
use kiln_ir::{Bounds, PAGE, Window};

use super::pages::{PagePool, PageTable};
use super::*;
use crate::compile::Compiled;

fn runtime(name: &str, sequences: usize) -> Runtime {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/data/zoo/{name}.gguf"));
    let model = Compiled::new(Gguf::open(&path).unwrap(), true).unwrap();
    let sizes = Sizes {
        context: Some(200),
        longest: None,
        step: Bounds {
            tokens: 100,
            outputs: 7,
        },
        sequences,
        pool: None,
        caps_context: false,
        cache_types: Default::default(),
    };
    let devices = DeviceSet::cpu(kiln_cpu::CpuOptions::with_threads(2));
    Runtime::load(&model, &devices, &sizes, &kiln_base::progress::Silent).unwrap()
}

#[test]
fn sequences_that_take_turns_at_the_pages_give_what_each_gives_alone() {
    let mut rng = fastrand::Rng::with_seed(1);
    let texts = [200, 120].map(|len| (0..len).map(|_| rng.u32(..384)).collect::<Vec<_>>());
    let mut runtime = runtime("llama", 2);
    let width = runtime.width();
    let alone = texts.each_ref().map(|tokens| {
        let (mut sequence, mut rows) = (runtime.begin().unwrap(), Vec::new());
        let feed = Feed::new(&mut sequence, tokens, tokens.len());
        let keep = |row: &[f32]| {
            rows.push(row.to_vec());
            Ok(())
        };
        runtime.feed(feed, keep).unwrap();
        runtime.end(sequence);
        rows
    });

    let (mut a, mut b) = (runtime.begin().unwrap(), runtime.begin().unwrap());
    assert!(runtime.begin().is_err());
    for (first, second) in texts[0].chunks(50).zip(texts[1].chunks(30)) {
        let feed = |sequence, tokens| Feed::new(sequence, tokens, 1);
        let feeds = &mut [feed(&mut a, first), feed(&mut b, second)];
        runtime.submit(feeds, Wanted::default()).unwrap();
        let rows = runtime.wait().unwrap().first().rows();
        assert_eq!(rows[..width], alone[0][a.len() - 1]);
        assert_eq!(rows[width..], alone[1][b.len() - 1]);
    }
}

#[test]
fn a_window_gets_by_with_the_pages_that_are_planned_for_it() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let (size, tokens, context) = (rng.usize(1..300), rng.usize(1..200), 5000);
        let window = [Window::Sliding(size), Window::Chunked(size)][rng.usize(..2)];
        let pages =
            kiln_backend::Capacity::pages_for_one(window, Bounds { tokens, outputs: 1 }, context);
        assert!(pages * PAGE < size + tokens + 2 * PAGE);
        let (mut pool, mut table, mut len) =
            (PagePool::new(window, pages), PageTable::default(), 0);
        while len + tokens <= context {
            let added = len..len + rng.usize(1..=tokens);
            let first_seen = window.behind(len).start / PAGE;
            pool.slide(&mut table, len);
            let no_copy = |_, _| unreachable!("no page is shared");
            assert!(pool.reserve(&mut table, added.clone(), no_copy).unwrap());
            let seen = &table.pages[first_seen..];
            assert!((1..seen.len()).all(|at| !seen[..at].contains(&seen[at])));
            len = added.end;
        }
    }
}

#[test]
fn a_model_that_looks_both_ways_takes_a_sequence_in_one_step_or_not_at_all() {
    let mut runtime = runtime("bert", 1);
    let mut sequence = runtime.begin().unwrap();
    let mut feed = |len, outputs| {
        let tokens = vec![5; len];
        let feed = Feed::new(&mut sequence, &tokens, outputs);
        runtime.feed(feed, |_| Ok(())).map_err(|e| e.to_string())
    };
    assert!(feed(101, 1).unwrap_err().contains("in one step"));
    assert!(feed(8, 8).unwrap_err().contains("in one step"));
    feed(100, 1).unwrap();
    assert!(feed(1, 1).unwrap_err().contains("cannot continue"));
}
