//! The two ends of a model: the token embeddings, and the output heads.

use kiln_base::Result;
use kiln_ir::{Input, Unary, Value, Window};

use crate::models::net::Net;
use crate::models::output::{DEEPSTACK_KEY, INPUT_EMBEDDINGS, Output, deepstack_input};

/// The linear layers that sentence-transformers puts after pooling. Pooling is linear too, so here
/// they come before it.
const PROJECTIONS: [&str; 2] = ["dense_2", "dense_3"];

/// The widest head by which attention takes a mean.
const MEAN_HEAD: usize = 64;

/// A family's classification head, wherever the file's metadata does not say.
#[derive(Clone, Copy)]
pub struct Classifier {
    /// The activation of its hidden layer.
    pub activation: Unary,
    /// Whether it reads the mean of a text's hidden states, and not those of one token.
    pub reads_mean: bool,
}

impl Classifier {
    pub const BERT: Self = Self {
        activation: Unary::Tanh,
        reads_mean: false,
    };
}

impl Net<'_> {
    pub fn embed(&mut self) -> Result<Value> {
        let x = self.embedding("token_embd", Input::Tokens)?;
        self.or_given_rows(x)
    }

    /// Embeds the tokens and multiplies the rows by the square root of their width, as Gemma's
    /// embedding module does.
    pub fn embed_scaled(&mut self) -> Result<Value> {
        let x = self.embedding("token_embd", Input::Tokens)?;
        let x = self.map(x * (self.width(x) as f32).sqrt())?;
        self.or_given_rows(x)
    }

    /// Replaces the rows of `x` with those that a step gives. One of the two terms is always zero,
    /// so the sum is exact.
    pub(super) fn or_given_rows(&mut self, x: Value) -> Result<Value> {
        let given = self.input(INPUT_EMBEDDINGS, self.width(x))?;
        let is_token = self.graph.add(Input::IsToken)?;
        self.map(x * is_token + given)
    }

    /// Adds a picture's rows for this layer, if it is one that has any.
    pub fn add_deepstack(&mut self, x: Value) -> Result<Value> {
        if self.layer() >= self.source.count_or(DEEPSTACK_KEY, 0)? {
            return Ok(x);
        }
        let given = self.input(&deepstack_input(self.layer()), self.width(x))?;
        self.add(x, given)
    }

    /// Adds the rows of a learned table of position or token type embeddings.
    pub fn add_embedding(&mut self, x: Value, name: &str, by: Input) -> Result<Value> {
        let rows = self.embedding(name, by)?;
        self.add(x, rows)
    }

    pub fn embedding(&mut self, name: &str, by: Input) -> Result<Value> {
        let rows = self.graph.add(by)?;
        self.lookup(&format!("{name}.weight"), rows)
    }

    /// Ends the graph with every head that the model has, given the last hidden state.
    pub fn finish(&mut self, x: Value) -> Result<()> {
        self.finish_scaled(x, 1.0)
    }

    /// Like [`Self::finish`], for a model that scales its logits.
    pub fn finish_scaled(&mut self, x: Value, logit_scale: f32) -> Result<()> {
        let cap = self.source.number("final_logit_softcapping")?;
        if self.output == Output::Logits {
            let logits = self.logits(x, logit_scale, cap)?;
            self.declare(Output::Logits.name(), logits)?;
        }
        let projected = self.projected(x)?;
        self.declare(Output::Embeddings.name(), projected)?;
        match self.source.why_it_cannot_rank()? {
            None => {
                let scores = self.scores(x)?;
                self.declare(Output::Scores.name(), scores)?;
            }
            // A missing or incomplete classifier is refused only when scores are asked for, since
            // the model may be used to embed.
            Some(_) => {
                self.source.skip(&["cls", "cls.norm", "cls.output"]);
                self.source.skip_keys("classifier.");
            }
        }
        self.source.skip(&["output"]);
        Ok(())
    }

    pub(super) fn declare(&mut self, name: &str, rows: Value) -> Result<()> {
        let selected = self.graph.select_outputs(rows)?;
        Ok(self.graph.declare_output(name, selected)?)
    }

    /// Builds the LM head. Without an output matrix, it is tied to the token embeddings.
    pub(super) fn logits(&mut self, x: Value, scale: f32, cap: Option<f32>) -> Result<Value> {
        let is_tied = !self.has("output");
        if is_tied && self.source.has("output.bias") {
            return Err(self.source.bad_tensor("output.weight", "is missing"));
        }
        let logits = self.linear(x, if is_tied { "token_embd" } else { "output" })? * scale;
        self.map(match cap {
            Some(cap) => (logits / cap).apply(Unary::Tanh) * cap,
            None => logits,
        })
    }

    fn projected(&mut self, mut x: Value) -> Result<Value> {
        for name in PROJECTIONS {
            if self.has(name) {
                x = self.linear(x, name)?;
            }
        }
        Ok(x)
    }

    /// Builds the classification head. An encoder's has a hidden layer, which BERT calls its
    /// pooler.
    fn scores(&mut self, mut x: Value) -> Result<Value> {
        let key = "classifier.pooling_type";
        let reads_mean = match self.source.get::<u32>(key)? {
            None => self.classifier.reads_mean,
            Some(1) => true,
            Some(2) => false,
            Some(other) => return Err(self.source.bad_key(key, &format!("is {other}"))),
        };
        if reads_mean {
            x = self.mean_of_text(x)?;
        }
        let activation = self.activation("classifier.activation", self.classifier.activation)?;
        if self.has("cls") {
            let hidden = self.linear(x, "cls")?;
            x = self.map(hidden.apply(activation))?;
        }
        if self.has("cls.norm") {
            x = self.layer_norm(x, "cls.norm")?;
        }
        self.linear(x, "cls.output")
    }

    /// Gives each token the mean of the rows that it sees, as attention with a query of zeros.
    fn mean_of_text(&mut self, x: Value) -> Result<Value> {
        let width = self.width(x);
        let head = (1..=MEAN_HEAD)
            .rfind(|&head| width.is_multiple_of(head))
            .unwrap_or(1);
        let zeros = self.map(x * 0.0)?;
        let cache = self.graph.cached(x, width / head, Window::All)?;
        let attention = self.attend(zeros, [cache; 2], head, 1.0)?;
        Ok(self.graph.add(attention)?)
    }
}
