//! Joins a model and its draft head in one program.

use std::path::Path;
use std::sync::Arc;

use kiln_backend::{TensorData, Tensors};
use kiln_base::files::Mapping;
use kiln_base::{Error, Result};
use kiln_formats::gguf::Gguf;
use kiln_ir::{Graph, passes};

use super::{Compiled, Signature, shapes};
use crate::models::{self, DRAFT_PREFIX, Output};
use crate::speculate::check_vocabulary;

#[derive(Clone)]
pub struct DraftHead {
    /// The head's own file, unless it is in the model's.
    pub(super) file: Option<Arc<Gguf>>,
    /// Like [`Compiled::portable`], with the head.
    pub(super) portable: Arc<Graph>,
}

/// Whether a file has a draft head and no model.
pub fn is_draft_head(path: &Path) -> bool {
    Gguf::open(path).is_ok_and(|file| models::is_only_draft_head(&file.metadata, &shapes(&file)))
}

impl Compiled {
    /// The same model, with a program that also drafts: with the head in `file`, or else with its
    /// own. Returns `None` if it has none. A projector has to be joined first.
    pub fn with_draft_head(&self, file: Option<Gguf>) -> Result<Option<Self>> {
        if self.output()? != Output::Logits {
            return Ok(None);
        }
        let name = file.as_ref().map(|it| it.path().display().to_string());
        let model = self.join(file);
        match name {
            None => model,
            Some(name) => {
                let none = || Error::Input("it has no head that Kiln knows".into());
                let model = model.and_then(|it| it.ok_or_else(none)).map_err(|fault| {
                    Error::Input(format!(
                        "{name} is not a draft head for this model ({fault}); give the one that \
                         was published with it"
                    ))
                });
                model.map(Some)
            }
        }
    }

    pub fn without_draft_head(self) -> Result<Self> {
        let signature = Signature {
            drafts: false,
            ..self.signature.clone()
        };
        Self { head: None, ..self }.with_signature(signature)
    }

    fn join(&self, file: Option<Gguf>) -> Result<Option<Self>> {
        let has_input = |layer: &usize| {
            let name = models::deepstack_input(*layer);
            self.portable.float_inputs().any(|input| input.name == name)
        };
        let metadata = self.metadata_with_deepstack((0..).take_while(has_input).count())?;
        let apart = file.as_ref().map(|it| (&it.metadata, shapes(it)));
        let apart = apart.as_ref().map(|(metadata, all)| (*metadata, &all[..]));
        let Some(graph) = models::lower_with_draft_head((&metadata, &shapes(&self.gguf)), apart)?
        else {
            return Ok(None);
        };
        if let Some(file) = &file {
            check_vocabulary(&self.metadata, &file.metadata)?;
        }
        let mut model = self.clone();
        model.signature.drafts = true;
        model.head = Some(DraftHead {
            file: file.map(Arc::new),
            portable: passes::run(passes::SIMPLIFY, graph)?.into(),
        });
        let model = model.rescheduled()?;
        model.weights().map(|_| Some(model))
    }
}

/// A model's tensors, and those of a draft head in a file of its own.
pub(super) struct WithHead<T> {
    pub model: T,
    pub head: Option<Arc<Gguf>>,
}

impl<T: Tensors> Tensors for WithHead<T> {
    fn get(&self, name: &str) -> Option<TensorData<'_>> {
        match self.head.as_ref().zip(name.strip_prefix(DRAFT_PREFIX)) {
            Some((head, name)) => head.get(name),
            None => self.model.get(name),
        }
    }

    fn release(&self, bytes: &[u8]) {
        self.model.release(bytes);
        self.head.iter().for_each(|head| head.release(bytes));
    }

    fn file_of(&self, bytes: &[u8]) -> Option<(&Path, &Mapping)> {
        (self.model.file_of(bytes)).or_else(|| self.head.as_ref()?.file_of(bytes))
    }
}
