//! Finds a model's projector, and joins the two.

use std::path::PathBuf;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};
use kiln_engine::compile::Compiled;
use kiln_engine::media::MediaReader;
use kiln_engine::models::Output;
use kiln_engine::models::projectors::{self, Projector, TokenLimits};
use kiln_engine::plan;
use kiln_formats::gguf::Gguf;
use kiln_store::LocatedModel;

#[derive(Clone, Default)]
pub struct MediaOptions {
    pub projector: ProjectorChoice,
    /// The bounds on the tokens of one picture.
    pub limits: TokenLimits,
    /// Whether the model will be given any media, if that is known. Without any, its own projector is
    /// not even opened.
    pub is_needed: Option<bool>,
}

#[derive(Clone, Default, PartialEq)]
pub enum ProjectorChoice {
    /// The one that is in the model's plan, stored with it, beside it or inside it, if there is any.
    #[default]
    Own,
    None,
    File(PathBuf),
}

impl MediaOptions {
    /// Lowers the projector. None of its weights is read.
    pub fn open(&self, files: &LocatedModel, fuse: bool) -> Result<Option<Projector>> {
        let has_towers = |gguf: Gguf| projectors::has_towers(&gguf.metadata, &gguf);
        self.open_with(files, fuse, || {
            Gguf::open(&files.path).is_ok_and(has_towers)
        })
    }

    fn open_with(
        &self,
        files: &LocatedModel,
        fuse: bool,
        has_towers: impl FnOnce() -> bool,
    ) -> Result<Option<Projector>> {
        if (self.limits.least.zip(self.limits.most)).is_some_and(|(least, most)| least > most) {
            let fault = "the least tokens of a picture are more than the most; lower the least";
            return Err(Error::Input(fault.into()));
        }
        let path = match &self.projector {
            ProjectorChoice::None => None,
            ProjectorChoice::File(path) => Some(path),
            ProjectorChoice::Own => match plan::open_projector(&files.path, self.limits, fuse)? {
                None => (files.projectors.first()).or_else(|| has_towers().then_some(&files.path)),
                kept => return Ok(kept),
            },
        };
        path.map(|path| Projector::open(path, self.limits, fuse))
            .transpose()
    }

    /// Gives `model` the inputs that its projector feeds. A fault in one that may never be needed, and
    /// that the user did not name, is only a warning here.
    pub fn join(
        &self,
        model: &mut Compiled,
        files: &LocatedModel,
        progress: &dyn Progress,
    ) -> Result<MediaReader> {
        let is_named = matches!(self.projector, ProjectorChoice::File(_));
        if !is_named && (self.is_needed == Some(false) || model.output()? != Output::Logits) {
            return Ok(MediaReader::default());
        }
        // A plan has the towers that it was compiled with, and no others.
        let has_towers =
            || projectors::has_towers(&model.metadata, &model.gguf) && !plan::is_plan(&files.path);
        let Some(projector) = self.open_with(files, model.fuse, has_towers).transpose() else {
            return Ok(MediaReader::default());
        };
        let projector = projector.and_then(|projector| {
            *model = model.for_projector(&projector)?;
            Ok(projector)
        });
        let is_fatal = is_named || self.is_needed == Some(true);
        match &projector {
            Err(error) if is_fatal || error.kind() == kiln_base::ErrorKind::Input => {
                Err(error.clone())
            }
            Err(error) => {
                progress.notice(&format!(
                    "warning: the model reads only text, because {error}"
                ));
                Ok(MediaReader::new(projector, self.limits))
            }
            Ok(_) => Ok(MediaReader::new(projector, self.limits)),
        }
    }
}
