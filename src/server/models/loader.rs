//! What the server needs of its front end, which holds the load options.

use kiln_base::Result;
use kiln_base::media::MediaKind;
use kiln_base::progress::Progress;
use kiln_engine::Engine;
use kiln_formats::gguf::Metadata;
use kiln_store::{LocatedModel, ModelSettings};
use kiln_text::ChatTemplate;

use super::CatalogEntry;

/// Finds and opens models.
pub trait ModelLoader: Send + Sync + 'static {
    /// The models that the server was started with, downloaded if need be.
    fn given(&self) -> Result<Vec<CatalogEntry>>;

    /// Further models, which may change from one request to the next.
    fn listed(&self) -> Vec<CatalogEntry>;

    /// Says how a model would be served, without compiling it.
    fn describe(&self, entry: &CatalogEntry, metadata: &Metadata) -> Result<ServedModel>;

    /// Whether the user set the model's context length, in which case no request can raise it.
    fn fixes_context(&self, entry: &CatalogEntry) -> bool;

    /// The free bytes of the GPUs that models are loaded on, apart from the host's own memory.
    fn free_gpu_memory(&self) -> usize;

    /// Opens a model without loading its weights, with a context of at least `context`.
    fn open(&self, entry: &CatalogEntry, context: Option<usize>) -> Result<PendingModel<'_>>;

    /// Finds a model to make another of. It fails if the new one would not be served alike.
    fn locate_for_copy(
        &self,
        entry: &CatalogEntry,
        progress: &dyn Progress,
    ) -> Result<LocatedModel>;

    /// Checks the settings of a model that a client wants to create.
    fn check(&self, settings: &ModelSettings) -> Result<()>;
}

pub struct ServedModel {
    pub files: LocatedModel,
    /// The stored settings, with the server's own in their place where it has any.
    pub settings: ModelSettings,
    pub template: Option<ChatTemplate>,
    /// What its projector reads, if it has one.
    pub media: Vec<MediaKind>,
    /// The context that it gets if there is enough memory.
    pub context: usize,
}

pub struct PendingModel<'a> {
    /// The bytes that the model will take once it is started.
    pub memory: usize,
    pub start: Box<dyn FnOnce() -> Result<Engine> + 'a>,
}
