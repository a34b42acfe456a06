//! Loads a model's graphs onto their devices, and starts the thread that runs them.

use std::sync::{Arc, mpsc};

use kiln_base::progress::{Progress, Silent};
use kiln_base::{Cause, Error, Result};
use kiln_text::sample::Grammars;

use crate::compile::Compiled;
use crate::embed::Embedder;
use crate::embed_queue::{EmbedLimits, EmbedQueue, EmbedRuntime};
use crate::handle::{Engine, EngineInfo, EngineState, WorkerThread};
use crate::link::EngineStatus;
use crate::model::{EngineSettings, OpenedModel, draft_sizes};
use crate::models::{self, Pooling};
use crate::prefix_cache::PrefixCache;
use crate::runtime::{DeviceSet, GraphLimits, Runtime, Sizes};
use crate::saved_state;
use crate::scheduler::Scheduler;
use crate::speculate::{Drafter, Speculator, check_vocabulary};
use crate::worker::Worker;

impl Engine {
    /// Loads the graphs that generate, draft and embed, all on `devices`.
    pub fn start(
        model: OpenedModel,
        settings: EngineSettings,
        devices: DeviceSet,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let name = devices.to_string();
        let load = move |model: &_, sizes: &_, progress: &dyn Progress| {
            Runtime::load(model, &devices, sizes, progress)
        };
        Self::start_with(model, settings, name, load, progress)
    }

    /// Like [`Self::start`], but on backends that the caller makes: `load` is called for each
    /// graph.
    pub fn start_with(
        model: OpenedModel,
        settings: EngineSettings,
        device: String,
        load: impl Fn(&Compiled, &Sizes, &dyn Progress) -> Result<Runtime> + Send + 'static,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (parallel, pooling) = (settings.sizes.sequences, model.pooling(&settings)?);
        let mut info = EngineInfo {
            device,
            context: 0,
            trained_context: models::trained_context(&model.compiled.metadata)?,
            parallel,
            memory: model.memory(&settings),
            generates: model.generates(),
            pooling,
            embedding_width: 0,
        };
        let status = EngineStatus::new(parallel.saturating_add(settings.queue));
        let identity = saved_state::identity(&model.compiled);
        let vocabulary = GraphLimits::of(&model.compiled.program.graph).vocabulary;
        let metadata = model.compiled.metadata.clone();

        let mut scheduler = None;
        if info.generates {
            if let Some(draft) = &model.draft {
                check_vocabulary(&metadata, &draft.metadata)?;
            }
            let runtime = load(&model.compiled, &model.sizes(&settings), progress)?;
            info.context = runtime.context();
            let drafter = model.draft.as_ref().map(|draft| {
                Drafter::new(load(
                    draft,
                    &draft_sizes(draft, &settings, info.context),
                    progress,
                )?)
            });
            scheduler = Some(Scheduler::new(
                runtime,
                PrefixCache::new(settings.host_cache),
                Speculator::new(settings.speculation, drafter.transpose()?),
                parallel,
                status.clone(),
            ));
        }

        let (mut embeddings, mut embed_limits) = (None, None);
        if let Some(pooling) = pooling {
            let embedder = model.embedder(pooling, &settings);
            let (runtime, limits) =
                load_embedder(model.compiled, &embedder, pooling, load, progress)?;
            if !info.generates {
                info.context = limits.longest;
            }
            (info.embedding_width, embed_limits) = (limits.width, Some(limits));
            embeddings = Some(EmbedQueue {
                embedder,
                runtime,
                tasks: Default::default(),
                status: status.clone(),
            });
        }

        if let Some(scheduler) = &mut scheduler {
            // Loading a later graph may have lost the device that the generator shares with it.
            scheduler.runtime.wait()?;
        }
        let worker = Worker {
            scheduler,
            embeddings,
            status: status.clone(),
        };
        let (orders, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("kiln-engine".into());
        let no_thread = |error: std::io::Error| {
            Error::from(Cause::NoThread {
                reason: error.to_string(),
            })
        };
        let thread = thread.spawn(|| worker.run(inbox)).map_err(no_thread)?;
        tracing::debug!(?info, "the engine has started");
        Ok(Self(Arc::new(EngineState {
            orders,
            _thread: WorkerThread(Some(thread)),
            grammars: Grammars::new(model.prompter.tokenizer.clone()),
            prompter: model.prompter,
            metadata,
            identity,
            vocabulary,
            embed_limits,
            status,
            info,
        })))
    }
}

fn load_embedder(
    model: Compiled,
    embedder: &Embedder,
    pooling: Pooling,
    load: impl Fn(&Compiled, &Sizes, &dyn Progress) -> Result<Runtime> + Send + 'static,
    progress: &dyn Progress,
) -> Result<(EmbedRuntime, EmbedLimits)> {
    let (model, sizes) = (model.with_signature(pooling.input())?, embedder.sizes);
    let runtime = load(&model, &sizes, progress)?;
    let limits = EmbedLimits {
        pooling,
        longest: runtime.longest_text(),
        vocabulary: runtime.vocabulary(),
        width: runtime.width(),
    };
    let context = Some(runtime.context());
    let grow = move |longest| {
        load(
            &model,
            &Sizes {
                context,
                longest: Some(longest),
                ..sizes
            },
            &Silent,
        )
    };
    Ok((
        EmbedRuntime::new(runtime, sizes.longest.unwrap_or(usize::MAX), grow),
        limits,
    ))
}
