//! A saved state: restored into an engine, continued for a token, and saved again.
//!
//! An input is the file without its checksum. In it, [`FILL`] and a u32 stand for that many bytes.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use kiln_base::Result;
use kiln_base::progress::{Progress, Silent};
use kiln_engine::compile::Compiled;
use kiln_engine::{
    Defaults, Engine, EngineSettings, Event, OpenedModel, Prompt, Prompter, Request, Restored,
    StateFile,
};
use kiln_formats::gguf::Gguf;
use kiln_text::Tokenizer;
use kiln_text::sample::{self, Seed};

use super::{FILLER, Reached, data, put, split, steps, temporary_folder};

const FILL: &[u8] = b"FILL";
/// One for each kind of state: a whole cache, sliding and chunked windows, and recurrent layers.
const MODELS: [&str; 4] = ["llama", "gemma2", "llama4", "qwen35"];
const CONTEXT: usize = 256;
/// The magic and the version.
const PREAMBLE_BYTES: usize = 12;

pub fn run(settings: u8, input: &[u8], reached: &mut Reached) -> Result<()> {
    let (folder, bytes, engine) = (temporary_folder(), seal(input), engine(settings));
    let (file, restored) = StateFile::open(&engine, &put(folder.path(), "state", &bytes))?;
    *reached = Reached::Parsed;
    let mut tokens = tokens(&bytes).expect("a file that was accepted");
    tokens.push(9);
    // A state that cannot be used leaves only a prompt to compute.
    if matches!(restored, Restored::State { .. }) && cached(&engine, &tokens)? > 0 {
        *reached = Reached::Used;
    }
    file.save(&engine, tokens)
}

fn engine(settings: u8) -> Engine {
    static LOADED: [OnceLock<(Compiled, Arc<Tokenizer>)>; 4] = [const { OnceLock::new() }; 4];
    let index = usize::from(settings >> 6);
    let (compiled, tokenizer) = LOADED[index].get_or_init(|| {
        let gguf = Gguf::open(&data(&format!("zoo/{}.gguf", MODELS[index])));
        let compiled = Compiled::new(gguf.expect("a test model"), true).expect("a test model");
        let tokenizer = Tokenizer::new(&compiled.metadata, None).expect("a test model");
        (compiled, Arc::new(tokenizer))
    });
    let model = OpenedModel {
        compiled: compiled.clone(),
        draft: None,
        prompter: Prompter {
            media: Default::default(),
            tokenizer: tokenizer.clone(),
            template: Err(kiln_base::Cause::NoChatTemplate.into()),
            defaults: Defaults::default(),
        },
    };
    let load = move |model: &_, sizes: &_, _: &dyn Progress| steps::load(settings, model, sizes);
    let settings = EngineSettings::new(steps::sizes(settings, CONTEXT));
    Engine::start_with(model, settings, String::new(), load, &Silent).expect("an engine")
}

/// Asks for one token after `tokens`, and says how many of them were not computed again.
fn cached(engine: &Engine, tokens: &[u32]) -> Result<usize> {
    let request = Request {
        prompt: Prompt::Tokens(tokens.into()),
        sampling: sample::Settings {
            seed: Some(Seed(1)),
            ..Default::default()
        },
        max_tokens: Some(1),
        ..Request::default()
    };
    let mut outcome = Ok(0);
    for event in engine.stream(request)? {
        match event {
            Event::Finished { finish, .. } => outcome = Ok(finish.usage.cached),
            Event::Failed(error) => outcome = Err(error),
            _ => {}
        }
    }
    // The engine outlives a panic of its thread.
    assert!(engine.failure().is_none());
    outcome
}

fn seal(input: &[u8]) -> Vec<u8> {
    let parts = split(input, FILL);
    let mut file = parts[0].to_vec();
    for (len, rest) in parts[1..].iter().filter_map(|it| it.split_first_chunk()) {
        let room = FILLER.len().saturating_sub(file.len());
        file.extend(&FILLER[..room.min(u32::from_le_bytes(*len) as usize)]);
        file.extend(rest);
    }
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file
}

fn number(rest: &mut &[u8]) -> Option<usize> {
    Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?) as usize)
}

fn bytes<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    number(rest).and_then(|len| rest.split_off(..len))
}

/// The tokens of a file, and what follows them.
fn split_at_state(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut rest = file.get(PREAMBLE_BYTES..)?;
    let [_model, _layout, tokens] = [(); 3].map(|()| bytes(&mut rest));
    Some((tokens?, rest))
}

fn tokens(file: &[u8]) -> Option<Vec<u32>> {
    let words = split_at_state(file)?.0.as_chunks().0.iter();
    Some(words.copied().map(u32::from_le_bytes).collect())
}

/// A sound file, as an input has it.
fn unseal(file: &[u8]) -> Option<Vec<u8>> {
    fn count(rest: &mut &[u8], input: &mut Vec<u8>) -> Option<usize> {
        number(rest).inspect(|&count| input.extend((count as u64).to_le_bytes()))
    }
    fn content(rest: &mut &[u8], input: &mut Vec<u8>) -> Option<()> {
        let len = count(rest, input)?;
        input.extend([FILL, &(len as u32).to_le_bytes()].concat());
        rest.split_off(..len).map(drop)
    }
    fn state(rest: &mut &[u8], input: &mut Vec<u8>) -> Option<()> {
        for _group in 0..count(rest, input)? {
            let _first = count(rest, input)?;
            for _page in 0..count(rest, input)? {
                content(rest, input)?;
            }
        }
        content(rest, input)
    }
    let (_, mut rest) = split_at_state(file)?;
    let mut input = file[..file.len() - rest.len()].to_vec();
    state(&mut rest, &mut input)?;
    // After the state, version 1 has only its checksum.
    for _checkpoint in 0..count(&mut rest, &mut input).unwrap_or(0) {
        let _len = count(&mut rest, &mut input)?;
        state(&mut rest, &mut input)?;
    }
    Some(input)
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let seed = |(settings, len): (u8, u32)| {
        let (folder, engine) = (temporary_folder(), engine(settings));
        let (path, tokens) = (
            folder.path().join("state"),
            Vec::from_iter((0..len).map(|at| at % 9)),
        );
        let (file, _) = StateFile::open(&engine, &path).expect("no file yet");
        cached(&engine, &tokens).expect("a reply");
        // A slot's file also has the checkpoints of a long sequence.
        let saved = match len > 64 {
            true => engine.save_slot(0, &path).map(drop),
            false => file.save(&engine, tokens),
        };
        saved.expect("room on the disk");
        let file = std::fs::read(path).expect("the state");
        (settings, unseal(&file).expect("a sound file"))
    };
    let lengths = |model: u8| [(model << 6, 3), (model << 6 | 1, 64), (model << 6 | 2, 140)];
    (0..MODELS.len() as u8)
        .flat_map(lengths)
        .map(seed)
        .collect()
}
