//! Chooses what drafts for a model: a draft head, a smaller model, or neither.

use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};
use kiln_engine::compile::{Compiled, is_draft_head};
use kiln_formats::gguf::Gguf;
use kiln_store::LocatedModel;

use super::LoadOptions;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum DraftHeadChoice {
    /// The one in the model's file or stored with it, if there is any and no draft model is named.
    #[default]
    IfAny,
    /// The named draft model's, or else the model's own. It is an error if there is none.
    Required,
    None,
}

impl LoadOptions {
    /// Whether the head that is stored with the model may be used.
    pub fn wants_own_head(&self) -> bool {
        self.draft.is_none() && self.draft_head != DraftHeadChoice::None
    }

    /// Gives `model` its draft head, or returns the draft model. A fault in a head that the user did
    /// not ask for is only a warning.
    pub(super) fn join_drafter(
        &self,
        model: &mut Compiled,
        files: &LocatedModel,
        progress: &dyn Progress,
    ) -> Result<Option<Compiled>> {
        let is_required = self.draft_head == DraftHeadChoice::Required;
        let joined = match &self.draft {
            Some(draft) => {
                let path = draft.path(progress)?;
                if !is_required && !is_draft_head(&path) {
                    return Ok(Some(draft.compile(self.fuse, progress)?.generative()?));
                }
                model.with_draft_head(Some(Gguf::open(&path)?))?
            }
            None if !self.wants_own_head() || self.settings.speculation.most == 0 => {
                return Ok(None);
            }
            None => match with_own_head(model, files) {
                Err(error) if !is_required => {
                    progress.notice(&format!("warning: no draft head is used, because {error}"));
                    None
                }
                joined => joined?,
            },
        };
        match joined {
            Some(joined) => *model = joined,
            None if is_required => return Err(Cause::NoDraftHead.into()),
            None => {}
        }
        Ok(None)
    }
}

fn with_own_head(model: &Compiled, files: &LocatedModel) -> Result<Option<Compiled>> {
    let named = || files.drafts.iter().find(|path| is_draft_head(path));
    match (
        model.with_draft_head(None)?,
        files.draft_head.as_ref().or_else(named),
    ) {
        (None, Some(path)) => model.with_draft_head(Some(Gguf::open(path)?)),
        (inside, _) => Ok(inside),
    }
}
