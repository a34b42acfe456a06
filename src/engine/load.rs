//! Loads a model's weights, and starts the thread that runs it.

use std::sync::{Arc, mpsc};

use kiln_base::{Cause, Error};
use kiln_text::sample::Grammars;

use super::embed_queue::{EmbedLimits, EmbedQueue};
use super::link::Status;
use super::model::draft_sizes;
use super::prefix_cache::PrefixCache;
use super::scheduler::Scheduler;
use super::speculate::{Drafter, Speculator, check_vocabulary};
use super::worker::Worker;
use super::{Embedder, Engine, Info, Inner, Model, Settings, Thread, saved_state};
use crate::compile::Compiled;
use crate::models;
use crate::runtime::{Limits, Runtime, Sizes};

impl Engine {
    /// `load` puts a graph on a device, and names the device. It is called for each graph: the
    /// generator's, its draft's, and the one that embeds.
    pub fn start<E: From<Error>>(
        model: Model,
        settings: Settings,
        load: impl Fn(&Compiled, &Sizes) -> Result<(Runtime, String), E>,
    ) -> Result<Self, E> {
        let (parallel, pooling) = (settings.sizes.sequences, model.pooling(&settings)?);
        let mut info = Info {
            device: String::new(),
            context: 0,
            trained_context: models::trained_context(&model.compiled.metadata)?,
            parallel,
            memory: model.memory(&settings),
            generates: model.generates(),
            pooling,
            embedding_width: 0,
        };
        let status = Status::new(parallel.saturating_add(settings.queue));
        let identity = saved_state::identity(&model.compiled);
        let vocabulary = Limits::of(&model.compiled.program.graph).vocabulary;

        let mut scheduler = None;
        if info.generates {
            if let Some(draft) = &model.draft {
                check_vocabulary(&model.compiled.metadata, &draft.metadata)?;
            }
            let (runtime, device) = load(&model.compiled, &model.sizes(&settings))?;
            (info.device, info.context) = (device, runtime.context());
            let drafter = model.draft.as_ref().map(|draft| {
                let (runtime, _) = load(draft, &draft_sizes(draft, &settings, info.context))?;
                Ok::<_, E>(Drafter::new(runtime)?)
            });
            scheduler = Some(Scheduler::new(
                runtime,
                PrefixCache::new(settings.host_cache),
                Speculator::new(settings.speculation, drafter.transpose()?),
                parallel,
                status.clone(),
            ));
        }

        let (mut compiled, mut embeddings, mut embed_limits) = (model.compiled, None, None);
        if let Some(pooling) = pooling {
            compiled = compiled.giving(pooling.input())?;
            let embedder = Embedder::serving(&compiled, pooling, settings.sizes);
            let (runtime, device) = load(&compiled, &embedder.sizes)?;
            let limits = EmbedLimits {
                pooling,
                longest: runtime.longest_text(),
                vocabulary,
                width: runtime.width(),
            };
            if !info.generates {
                (info.device, info.context) = (device, limits.longest);
            }
            (info.embedding_width, embed_limits) = (limits.width, Some(limits));
            embeddings = Some(EmbedQueue {
                embedder,
                runtime,
                tasks: Default::default(),
                status: status.clone(),
            });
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
        Ok(Self(Arc::new(Inner {
            orders,
            _thread: Thread(Some(thread)),
            grammars: Grammars::new(model.prompter.tokenizer.clone()),
            prompter: model.prompter,
            metadata: compiled.metadata,
            identity,
            vocabulary,
            embed_limits,
            status,
            info,
        })))
    }
}
