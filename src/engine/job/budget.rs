//! Closes a model's reasoning for it, once that has used up its budget of tokens.

use std::collections::VecDeque;

use kiln_text::Reply;

#[derive(Clone)]
pub struct ReasoningBudget {
    left: usize,
    /// The tokens to write before the reasoning is first closed.
    message: Vec<u32>,
    /// The tokens that the model is being made to write.
    closing: VecDeque<u32>,
    was_reasoning: bool,
}

impl ReasoningBudget {
    pub fn new(tokens: usize, message: Vec<u32>, reply: &Reply) -> Self {
        let mut budget = Self {
            left: tokens,
            message,
            closing: VecDeque::new(),
            was_reasoning: false,
        };
        budget.look_ahead(reply);
        budget
    }

    /// The token that has to come next.
    pub fn forced(&self) -> Option<u32> {
        self.closing.front().copied()
    }

    /// Takes note of a token that `reply` has just parsed.
    pub fn follow(&mut self, token: u32, reply: &Reply) {
        self.left = self.left.saturating_sub(self.was_reasoning.into());
        // If a grammar has overruled the forced token, the way out is worked out again.
        if self.closing.pop_front() != Some(token) {
            self.closing.clear();
        }
        self.look_ahead(reply);
    }

    fn look_ahead(&mut self, reply: &Reply) {
        self.was_reasoning = reply.is_reasoning();
        if self.left == 0 && self.was_reasoning && self.closing.is_empty() {
            self.closing = match self.message.is_empty() {
                true => reply.reasoning_end().into(),
                false => std::mem::take(&mut self.message).into(),
            };
        }
    }
}
