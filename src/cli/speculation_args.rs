//! The flags of speculative decoding.

use std::ffi::OsString;

use kiln_engine::Speculation;

use super::options::between;
use super::{Failure, Outcome};
use crate::load::{DraftHeadChoice, ModelSource};

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct SpeculationArgs {
    /// A small model of the same family, or a draft head, to guess the next tokens (also -md)
    #[arg(long, value_name = "MODEL", aliases = ["spec-draft-model", "hf-repo-draft"])]
    model_draft: Option<OsString>,
    /// What guesses: the model's draft head (draft-mtp), a draft model, a lookup in the context
    /// (ngram-simple), or none [default: the draft model, or else any head]
    #[arg(long, value_name = "TYPES", value_delimiter = ',')]
    spec_type: Vec<Kind>,
    /// The longest guess; the engine picks the length that pays [default: 16]
    #[arg(long, value_name = "N", value_parser = between(0, 64))]
    #[arg(aliases = ["draft", "draft-n", "spec-draft-n-max"])]
    draft_max: Option<usize>,
    /// The shortest guess, even where it does not pay [default: 0]
    #[arg(long, value_name = "N", value_parser = between(0, 64))]
    #[arg(aliases = ["draft-n-min", "spec-draft-n-min"])]
    draft_min: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    None,
    DraftSimple,
    DraftMtp,
    #[value(aliases = ["ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])]
    NgramSimple,
}

impl SpeculationArgs {
    pub fn draft(&self) -> Outcome<Option<ModelSource>> {
        if self.model_draft.is_none() && self.spec_type.contains(&Kind::DraftSimple) {
            return Err(Failure::Usage(
                "draft-simple needs a draft model; give -md MODEL".into(),
            ));
        }
        let name = self.model_draft.as_ref();
        Ok(name
            .filter(|_| self.spec_type != [Kind::None])
            .map(ModelSource::new))
    }

    pub fn draft_head(&self) -> DraftHeadChoice {
        match &self.spec_type[..] {
            [] => DraftHeadChoice::IfAny,
            kinds if kinds.contains(&Kind::DraftMtp) => DraftHeadChoice::Required,
            _ => DraftHeadChoice::None,
        }
    }

    pub fn settings(&self) -> Speculation {
        let usual = Speculation::default();
        let least = self.draft_min.unwrap_or(usual.least);
        Speculation {
            lookup: self.spec_type.contains(&Kind::NgramSimple),
            most: self.draft_max.unwrap_or(usual.most.max(least)),
            least,
        }
    }
}
