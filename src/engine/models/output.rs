//! What a model is for: generating, embedding or ranking.

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, TensorInfo};

use super::source::Source;

/// The input of rows that stand in for tokens, such as the embeddings of a picture.
pub const INPUT_EMBEDDINGS: &str = kiln_ir::FloatInput::EMBEDDINGS;
/// How many of a model's first layers have a [`deepstack_input`].
pub const DEEPSTACK_KEY: &str = "n_deepstack_layers";

/// The output of a model's hidden states, which its draft head reads.
pub const STATE: &str = "state";
pub const DRAFT_LOGITS: &str = "draft_logits";
/// The draft head's input for the state before each token, and its output of the state after.
pub const DRAFT_STATE: &str = "draft_state";

/// The input of a picture's rows that are added after this layer.
pub(crate) fn deepstack_input(layer: usize) -> String {
    format!("deepstack_{layer}")
}

/// What a graph gives for each token whose result is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Logits,
    /// The last hidden state, through any projections that follow it.
    Embeddings,
    /// The logits of a classifier.
    Scores,
}

/// How the rows of a text's tokens become one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Keeps every token's row.
    None,
    Mean,
    /// Takes the first token's row.
    Cls,
    Last,
    /// The scores of the token that has seen the whole text: an encoder's first, a decoder's last.
    Rank,
}

impl Output {
    /// Its name among a graph's outputs. Plans store it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Logits => "logits",
            Self::Embeddings => "hidden",
            Self::Scores => "scores",
        }
    }

    /// Returns the model's default output.
    pub fn of(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        Self::declared(&Source::new(metadata, tensors)?)
    }

    /// Why the model's graph lacks this output.
    pub fn why_missing(self, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Error> {
        Ok(
            match (self, Source::new(metadata, tensors)?.why_it_cannot_rank()?) {
                (Self::Scores, Some(fault)) => Error::Unsupported(fault.into()),
                _ => Error::Plan(format!(
                    "the model's graph has no output `{}`; compile it again",
                    self.name()
                )),
            },
        )
    }

    fn declared(source: &Source) -> Result<Self> {
        Ok(match Pooling::declared(source)? {
            Some(pooling) => pooling.input(),
            None if source.is_causal()? => Self::Logits,
            None => Self::Embeddings,
        })
    }
}

impl Pooling {
    /// Returns the pooling that the file declares. Without one, a decoder uses its last token, the
    /// only one that has seen the whole text, and an encoder gets `None`.
    pub fn of(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Option<Self>> {
        let source = Source::new(metadata, tensors)?;
        Ok(Self::declared(&source)?.or(source.is_causal()?.then_some(Self::Last)))
    }

    fn declared(source: &Source) -> Result<Option<Self>> {
        // `cls` alone is no classifier: ModernBERT's masked-LM head has that layer too.
        let has_classifier = source.has("cls.output.weight");
        Ok(match source.count_or("pooling_type", 0)? {
            0 => has_classifier.then_some(Self::Rank),
            1 => Some(Self::Mean),
            2 => Some(Self::Cls),
            3 => Some(Self::Last),
            4 => Some(Self::Rank),
            other => return Err(source.bad_key("pooling_type", &format!("is {other}"))),
        })
    }

    /// Whether its result is one embedding, which is usually scaled to a length of 1.
    pub fn normalizes(self) -> bool {
        !matches!(self, Self::None | Self::Rank)
    }

    /// The graph output whose rows it pools.
    pub fn input(self) -> Output {
        match self {
            Self::Rank => Output::Scores,
            _ => Output::Embeddings,
        }
    }
}

impl Source<'_> {
    /// Returns why the model cannot rank, or `None` if it has a complete classifier.
    pub(super) fn why_it_cannot_rank(&self) -> Result<Option<&'static str>> {
        Ok(if !self.has("cls.output.weight") {
            Some("the model has no classifier to rank with; use a reranker")
        } else if !self.has("cls.weight") && !self.is_causal()? {
            Some(
                "the reranker's pooler was dropped in conversion, so its scores would be wrong; \
                 make the file with `kiln convert`",
            )
        } else {
            None
        })
    }
}
