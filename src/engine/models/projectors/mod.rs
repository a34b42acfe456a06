//! Projectors: the encoders that turn a picture or a sound into rows for a text model.
//!
//! A projector file has a *tower* for each kind of media that it takes. A file in `families` lowers
//! one to a graph from the same blocks as a text model, and describes its preprocessing as data, which
//! `vision` or `audio` carries out. Where llama.cpp and transformers differ, they follow transformers.

mod audio;
mod families;
mod file;
mod ollama;
mod sizing;
mod vision;

use std::path::Path;
use std::sync::Arc;

use kiln_backend::{Program, Weights};
use kiln_base::media::MediaKind;
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Gguf, Metadata, MetadataValue};
use kiln_ir::{FloatInput, FloatRows, Graph, Step, passes};

use super::net::Net;
use super::output::Output;
use super::source::Source;
use crate::compile;
use audio::Audio;
use file::ProjectorFile;
use vision::Vision;

pub use audio::Transcription;
pub use ollama::has_towers;
pub use sizing::TokenLimits;

pub struct Projector {
    file: Arc<ProjectorFile>,
    /// There is at least one, and no two are of one kind.
    pub towers: Vec<Tower>,
}

pub struct Tower {
    /// Simplified, and not yet fused. Each output has the name of the text model's input that it feeds.
    pub portable: Graph,
    pub program: Program,
    processor: Processor,
}

/// What a family's file says about its media, beside its graph.
enum Processor {
    Vision(Arc<Vision>),
    Audio(Arc<Audio>),
}

/// A picture or a sound that is ready for its tower.
pub struct Processed {
    pub layout: Vec<Piece>,
    /// Their outputs, one after another, are the rows of `layout`.
    pub passes: Vec<Pass>,
    /// What the passes hold: pixels, or a spectrogram.
    pub bytes: usize,
    /// The columns of the grid that the rows form, if the text model's M-RoPE is to know it.
    pub grid_columns: Option<usize>,
    /// Whether the rows attend to each other both ways in the text model.
    pub is_span: bool,
}

/// A part of what stands for a picture or a sound in a prompt.
#[derive(Clone)]
pub enum Piece {
    /// Text that may spell control tokens.
    Marker(String),
    Rows(usize),
}

/// Makes one step of a tower, given a blank step of so many tokens. Inputs are many times the size
/// of their pixels, so they are made only when their turn comes.
pub type Pass = Box<dyn Fn(&dyn Fn(usize) -> Step) -> Step + Send + Sync>;

impl Projector {
    /// Opens llama.cpp's `mmproj` file, or one of Ollama's models that has its towers inside.
    pub fn open(path: &Path, limits: TokenLimits, fuse: bool) -> Result<Self> {
        Self::new(Gguf::open_any(path)?, limits, fuse)
    }

    pub fn new(gguf: Gguf, limits: TokenLimits, fuse: bool) -> Result<Self> {
        let mut file = ProjectorFile::new(gguf);
        ollama::translate(&mut file)?;
        let mut towers = Vec::new();
        for kind in [MediaKind::Image, MediaKind::Audio] {
            if let Some(name) = projector_type(&file.metadata, kind)? {
                towers.push(Tower::new(&mut file, kind, &name, limits, fuse)?);
            }
        }
        if towers.is_empty() {
            let path = file.gguf.path().display();
            return Err(Error::Unsupported(format!(
                "{path} is not a projector; give the model's file that has `mmproj` in its name"
            )));
        }
        let file = file.into();
        Ok(Self { file, towers })
    }

    pub fn gguf(&self) -> &Arc<Gguf> {
        &self.file.gguf
    }

    pub fn weights(&self, tower: &Tower) -> Result<Weights> {
        Weights::new(self.file.clone(), &tower.program.graph)
    }

    pub fn tower(&self, kind: MediaKind) -> Option<&Tower> {
        self.towers.iter().find(|tower| tower.kind() == kind)
    }

    /// How many of the text model's first layers get rows of their own.
    pub fn deepstack_layers(&self) -> usize {
        let extra = (self.towers.iter()).map(|tower| tower.portable.outputs().len() - 1);
        extra.fold(0, usize::max)
    }

    /// The most rows that the text model has to take in one step.
    pub fn longest_span(&self) -> usize {
        let span = |tower: &Tower| match &tower.processor {
            Processor::Vision(vision) if vision.is_span => vision.most_tokens(),
            _ => 0,
        };
        self.towers.iter().map(span).fold(0, usize::max)
    }

    /// Refuses a text model whose graph does not take what the towers give, or whose vocabulary lacks
    /// their markers.
    pub fn check(&self, text: &Graph, metadata: &Metadata) -> Result<()> {
        let has_token = |spelling: &str| match metadata.value("tokenizer.ggml.tokens") {
            Some(MetadataValue::StringArray(tokens)) => {
                tokens.iter().any(|it| it == spelling.as_bytes())
            }
            _ => true,
        };
        for tower in &self.towers {
            let graph = &tower.program.graph;
            for output in graph.outputs() {
                let width = graph[output.value].width();
                let fits = |input: &FloatInput| input.name == output.name && input.width == width;
                if !text.float_inputs().any(fits) || !has_token(tower.telltale()) {
                    let path = self.gguf().path().display();
                    return Err(Error::Unsupported(format!(
                        "the projector in {path} does not fit this model; use the two files that came together"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Tower {
    fn new(
        file: &mut ProjectorFile,
        kind: MediaKind,
        name: &str,
        limits: TokenLimits,
        fuse: bool,
    ) -> Result<Self> {
        let family = families::find(name, kind)?;
        let (keys, blocks) = match kind {
            MediaKind::Image => ("clip.vision", "v.blk"),
            MediaKind::Audio => ("clip.audio", "a.blk"),
        };
        (family.rearrange)(file)?;
        let tensors = file.infos();
        let source = Source::of_tower(&file.metadata, &tensors, keys, blocks)?;
        let mut net = Net::new(source, Output::Embeddings);
        let mut processor = (family.lower)(&mut net, file)?;
        if let Processor::Vision(vision) = &mut processor {
            *vision = vision.within(limits)?.into();
        }

        let is_audio = |name: &str| name.starts_with("a.") || name.starts_with("mm.a.");
        let mut unused = net.source.unused_tensors();
        if let Some(tensor) = unused.find(|it| is_audio(it) == (kind == MediaKind::Audio)) {
            return Err(Error::Unsupported(format!(
                "the tensor {} is no part of the projector {name} as Kiln knows it; update Kiln, or \
                 use another model",
                quoted(tensor)
            )));
        }
        drop(unused);
        net.graph.verify()?;
        let portable = passes::run(passes::SIMPLIFY, net.graph)?;
        Ok(Self {
            program: compile::schedule(&portable, fuse)?,
            portable,
            processor,
        })
    }

    pub fn kind(&self) -> MediaKind {
        match self.processor {
            Processor::Vision(_) => MediaKind::Image,
            Processor::Audio(_) => MediaKind::Audio,
        }
    }

    /// What the model's chat template writes in the place of such media.
    pub fn placeholder(&self) -> &'static str {
        match &self.processor {
            Processor::Vision(vision) => vision.markers.placeholder,
            Processor::Audio(audio) => audio.markers.placeholder,
        }
    }

    /// One token of its markers.
    fn telltale(&self) -> &'static str {
        match &self.processor {
            Processor::Vision(vision) => vision.markers.close.trim(),
            Processor::Audio(audio) => audio.markers.open,
        }
    }

    pub fn transcription(&self) -> Option<Transcription> {
        match &self.processor {
            Processor::Vision(_) => None,
            Processor::Audio(audio) => Some(audio.transcription),
        }
    }

    /// The most tokens in one of its own steps.
    pub fn largest_pass(&self) -> usize {
        match &self.processor {
            Processor::Vision(vision) => vision.largest_pass(),
            Processor::Audio(audio) => audio.pass_tokens(),
        }
    }

    pub fn tokens_per_output(&self) -> usize {
        match &self.processor {
            Processor::Vision(vision) => vision.merge.pow(2),
            Processor::Audio(audio) => audio.stack,
        }
    }

    /// Decodes a file. `admit` is told the number of rows, and may refuse them before the costly part.
    pub fn process(&self, bytes: &[u8], admit: &dyn Fn(usize) -> Result<()>) -> Result<Processed> {
        match &self.processor {
            Processor::Vision(vision) => vision.process(bytes, admit),
            Processor::Audio(audio) => audio.process(bytes, admit),
        }
    }
}

/// Gives `numbers` to an input, for the first `rows` tokens of a step.
fn give(step: &mut Step, input: &str, rows: usize, numbers: Vec<f32>) {
    let (input, tokens) = (input.into(), 0..rows);
    step.floats.push(FloatRows {
        input,
        tokens,
        numbers,
    });
}

/// The family of the file's tower for `kind`, if it has one.
fn projector_type(metadata: &Metadata, kind: MediaKind) -> Result<Option<String>> {
    let sense = match kind {
        MediaKind::Image => "vision",
        MediaKind::Audio => "audio",
    };
    if metadata.get(&format!("clip.has_{sense}_encoder"))? != Some(true) {
        return Ok(None);
    }
    let own: Option<&str> = metadata.get(&format!("clip.{sense}.projector_type"))?;
    // LLaVA's files, the oldest, name none.
    Ok(Some(
        own.or(metadata.get("clip.projector_type")?)
            .unwrap_or("mlp")
            .into(),
    ))
}
