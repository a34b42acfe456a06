//! `kiln ir`

use std::path::{Path, PathBuf};

use clap::builder::PossibleValuesParser;
use kiln_backend::{CacheType, CacheTypes, Program};
use kiln_base::media::MediaKind;
use kiln_base::{Cause, Error, Result, files};
use kiln_engine::models::projectors::Projector;
use kiln_engine::plan::{self, Plan};
use kiln_engine::{compile, models};
use kiln_formats::gguf::Gguf;
use kiln_ir::{Graph, passes};

use super::Outcome;
use super::inspect::DEFAULT_STEP;
use super::media_args::ProjectorArgs;
use super::options::{ModelArg, one_of};
use super::output::{self, size};
use super::progress::Bars;
use crate::load::ProjectorChoice;

/// The stage before any pass.
const LOWER: &str = "lower";

#[derive(clap::Args)]
pub struct IrCommand {
    #[command(flatten)]
    model: ModelArg,
    /// Stop after this pass [default: the last]
    #[arg(long, value_name = "PASS", value_parser = stages())]
    after: Option<String>,
    /// Show the projector's graph for these, in place of the text model's; MODEL may be an mmproj file
    #[arg(long, value_name = "MEDIA")]
    #[arg(value_parser = one_of([("image", MediaKind::Image), ("audio", MediaKind::Audio)]))]
    tower: Option<MediaKind>,
    /// What to show
    #[arg(long, value_enum, default_value_t = Emit::Text)]
    emit: Emit,
    /// Write to a file; for wgsl, to a folder with a file for each kernel
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    projector: ProjectorArgs,
    #[cfg(feature = "gpu")]
    #[command(flatten)]
    shaders: super::gpu::ShaderArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Emit {
    /// The graph as text, which this command also takes as MODEL
    Text,
    /// The graph for Graphviz
    Dot,
    /// The GPU's kernels
    #[cfg(feature = "gpu")]
    Wgsl,
    /// The buffers that hold the activations
    Memory,
}

fn stages() -> PossibleValuesParser {
    let passes = passes::SIMPLIFY.iter().chain(passes::FUSE);
    PossibleValuesParser::new([LOWER].into_iter().chain(passes.map(|pass| pass.name)))
}

impl IrCommand {
    pub fn run(self) -> Outcome {
        self.model.adapters.refuse()?;
        let mut source = self.model.source()?;
        source.media = self.projector.options();
        let mut files = source.locate(&Bars::default())?.files;
        let is_projector = |file: Gguf| matches!(models::architecture(&file.metadata), Ok("clip"));
        let is_projector = Gguf::open_any(&files.path).is_ok_and(is_projector);
        if is_projector {
            files.projectors = vec![files.path.clone()];
        }
        let program = if is_projector || self.tower.is_some() {
            self.tower(source.media.open(&files, true)?.as_ref())?
        } else if matches!(source.media.projector, ProjectorChoice::File(_)) {
            let mut model = source.compile(true, &Bars::default())?;
            source.media.join(&mut model, &files, &Bars::default())?;
            self.run_passes(model.unfused()?)?
        } else {
            self.program(&files.path)?
        };
        let text = match self.emit {
            Emit::Text => program.graph.to_string(),
            Emit::Dot => program.graph.to_dot(),
            Emit::Memory => memory(&program),
            #[cfg(feature = "gpu")]
            Emit::Wgsl => return self.shaders.emit(&program, self.output.as_deref()),
        };
        let Some(path) = &self.output else {
            return output::print(text);
        };
        output::refuse_to_replace_a_model(path)?;
        Ok(files::write(path, text.as_bytes())?)
    }

    fn tower(&self, projector: Option<&Projector>) -> Outcome<Program> {
        let kind = self.tower.or(projector.map(|it| it.towers[0].kind()));
        let kind = kind.unwrap_or(MediaKind::Image);
        let tower = projector.and_then(|it| it.tower(kind));
        let tower = tower.ok_or(Error::from(Cause::NoProjector { kind }))?;
        if self.after.is_none() {
            return Ok(tower.program.clone());
        }
        note!("A tower's graph has already been through the passes up to `narrow`.");
        self.run_passes(tower.portable.clone())
    }

    fn program(&self, path: &Path) -> Outcome<Program> {
        let graph = if plan::is_plan(path) {
            let model = Plan::open(path)?.model;
            if self.after.is_none() {
                return Ok(model.for_caches(self.cache_types())?.into_owned().program);
            }
            note!("A plan's graph has already been through the passes up to `narrow`.");
            model.unfused()?
        } else if let Some(text) = graph_text(path)? {
            let fault = |error| format!("{}: {error}; correct it and try again", path.display());
            text.parse::<Graph>()
                .map_err(|error| Error::Input(fault(error)))?
        } else {
            compile::lower(&Gguf::open(path)?)?
        };
        self.run_passes(graph)
    }

    fn cache_types(&self) -> CacheTypes {
        #[cfg(feature = "gpu")]
        return self.shaders.cache_types();
        #[cfg(not(feature = "gpu"))]
        CacheTypes::default()
    }

    fn run_passes(&self, mut graph: Graph) -> Outcome<Program> {
        let (mut stage, types) = (LOWER, self.cache_types());
        for pass in passes::SIMPLIFY.iter().chain(passes::FUSE) {
            if self.after.as_deref() == Some(stage) {
                break;
            }
            // The rotations go in where loading puts them: just before fusion.
            if pass.name == passes::FUSE[0].name && types != CacheTypes::default() {
                let is_quantized = |role| types.of(role) != CacheType::F16;
                graph = passes::rotate_caches(&graph, is_quantized).map_err(Error::from)?;
            }
            (graph, stage) = (pass.run(&graph).map_err(Error::from)?, pass.name);
        }
        Ok(Program::new(graph))
    }
}

/// The file's text, if it starts as a graph does.
fn graph_text(path: &Path) -> Result<Option<String>> {
    let bytes = files::map(path)?;
    // The filter skips a byte order mark, blank space, and the zero bytes of UTF-16.
    let printed = bytes
        .iter()
        .copied()
        .take(1 << 16)
        .filter(u8::is_ascii_graphic);
    let start: Vec<_> = printed.take(5).collect();
    let is_graph = matches!(start[..], [b'%' | b'@' | b'#', ..]) || start == b"layer";
    is_graph
        .then(|| kiln_base::encoding::decode_user_file(&files::read_text(path)?))
        .transpose()
}

fn memory(program: &Program) -> String {
    let Program {
        graph, allocation, ..
    } = program;
    let sizes = allocation.sizes(graph, DEFAULT_STEP);
    let mut held = vec![Vec::new(); sizes.len()];
    for &value in graph.nodes().iter().flat_map(|node| &node.results) {
        if let (Some(buffer), Some(rows)) = (allocation.buffer(value), graph[value].rows()) {
            held[buffer].push((rows.elements(DEFAULT_STEP), graph[value]));
        }
    }
    let mut text = format!(
        "For steps of {} tokens and one output:\n\n",
        DEFAULT_STEP.tokens
    );
    text += "buffer         size  values  largest\n";
    for (buffer, (values, elements)) in held.iter().zip(&sizes).enumerate() {
        if let Some((_, largest)) = values.iter().max_by_key(|(elements, _)| elements) {
            text += &format!(
                "{buffer:6} {:>12} {:7}  {largest}\n",
                size(4 * elements),
                values.len()
            );
        }
    }
    let (total, values) = (4 * sizes.iter().sum::<usize>(), held.concat());
    let unshared = 4 * values.iter().map(|(elements, _)| elements).sum::<usize>();
    text + &format!(
        "\nactivations: {} ({total} bytes) in {} buffers; a buffer for each of the {} values would take {}\n",
        size(total),
        sizes.len(),
        values.len(),
        size(unshared)
    )
}
