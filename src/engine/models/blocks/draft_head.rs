//! Draft heads for multi-token prediction, or MTP (Gloeckle et al., 2024; DeepSeek-AI, 2024).
//!
//! A head guesses the token after next, from a token and the model's hidden state before it. It also
//! gives a state of its own, from which it can guess again.

use kiln_base::Result;
use kiln_ir::{FloatInput, Input, Layer, Op, Value};

use crate::models::net::Net;
use crate::models::output::{DRAFT_LOGITS, DRAFT_STATE, STATE};

/// What a head computes for each token.
pub struct Guess {
    /// The input of the LM head.
    pub hidden: Value,
    /// What takes the place of the model's state in the next guess.
    pub state: Value,
}

impl Net<'_> {
    /// A whole model of `layer`s and a last RMS norm, whose draft head has one more such layer.
    pub fn decoder_with_draft_head(
        &mut self,
        layer: impl Fn(&mut Self, Value) -> Result<Value>,
    ) -> Result<()> {
        let x = self.embed()?;
        let x = self.layers(x, &layer)?;
        let x = self.rms_norm(x, "output_norm")?;
        self.finish(x)?;
        self.mtp_head(x, layer)
    }

    /// DeepSeek V3's head: one `layer` between a projection and a norm.
    pub fn mtp_head(
        &mut self,
        state: Value,
        layer: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<()> {
        self.draft_head(state, Self::embed, |net, embedding, state| {
            let x = net.join_for_mtp(embedding, state)?;
            let x = layer(net, x)?;
            let hidden = net.mtp_norm(x)?;
            Ok(Guess {
                hidden,
                state: hidden,
            })
        })
    }

    /// Projects a token's embedding and a state, side by side, to the input of the head's layer.
    pub fn join_for_mtp(&mut self, embedding: Value, state: Value) -> Result<Value> {
        let embedding = self.rms_norm(embedding, "nextn.enorm")?;
        let state = self.rms_norm(state, "nextn.hnorm")?;
        let both = self.concat(embedding, state, 1)?;
        self.linear(both, "nextn.eh_proj")
    }

    pub fn mtp_norm(&mut self, x: Value) -> Result<Value> {
        match self.has("nextn.shared_head_norm") {
            true => self.rms_norm(x, "nextn.shared_head_norm"),
            false => self.rms_norm(x, "output_norm"),
        }
    }

    /// Adds the head to a finished model, if one is asked for. `build` gets the embedding and the
    /// state, and its names are those of the head's first block. The head uses the model's `embed`
    /// and LM head unless it has its own.
    pub fn draft_head(
        &mut self,
        state: Value,
        embed: fn(&mut Self) -> Result<Value>,
        build: impl FnOnce(&mut Self, Value, Value) -> Result<Guess>,
    ) -> Result<()> {
        let Some(mut head) = self.head.take() else {
            return Ok(());
        };
        head.assume_as(&self.source);
        let (model_nodes, width) = (self.graph.nodes().len(), self.width(state));
        let last_states = self.graph.select_outputs(state)?;
        self.graph.enter(Layer::Draft);
        let mut embedding = embed(self)?;
        let vocabulary = self.matrix("token_embd.weight")?.rows;
        let model = std::mem::replace(&mut self.source, head);
        if self.has("nextn.embed_tokens") {
            if self.matrix("nextn.embed_tokens.weight")?.rows < vocabulary {
                return Err((self.source).bad_tensor("nextn.embed_tokens.weight", "lacks tokens"));
            }
            let own = self.embedding("nextn.embed_tokens", Input::Tokens)?;
            embedding = self.or_given_rows(own)?;
        }
        let name = DRAFT_STATE.into();
        let given = self.graph.add(FloatInput { name, width })?;
        let guess = build(self, embedding, given)?;
        self.check_same_width(guess.state, state)?;

        let own_output = match self.source.is_assistant() {
            true => "token_embd",
            false => "nextn.shared_head_head",
        };
        let logits = (self.has(own_output)).then(|| self.linear(guess.hidden, own_output));
        self.source = model;
        let logits = logits.unwrap_or_else(|| self.logits(guess.hidden, 1.0, None))?;

        // A head with a KV cache of its own has to read the state of every token.
        let has_cache =
            (self.graph.nodes()[model_nodes..].iter()).any(|it| matches!(it.op, Op::Cache(_)));
        (self.graph).declare_output(STATE, if has_cache { state } else { last_states })?;
        self.declare(DRAFT_LOGITS, logits)?;
        self.declare(DRAFT_STATE, guess.state)
    }
}
