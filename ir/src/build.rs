//! Shorthands for adding unfused nodes to a graph.

use crate::*;

impl Graph {
    /// Adds a node and returns its first result.
    pub fn add(&mut self, op: impl Into<Op>) -> Result<Value> {
        Ok(self.push(op.into())?[0])
    }

    pub fn map(&mut self, expr: Expr) -> Result<Value> {
        self.add(Map { expr })
    }

    pub fn gather(&mut self, table: Value, rows: Value) -> Result<Value> {
        let epilogue = Epilogue::default();
        self.add(Gather {
            table,
            rows,
            epilogue,
        })
    }

    pub fn select_outputs(&mut self, x: Value) -> Result<Value> {
        let rows = self.add(Input::Outputs)?;
        self.add(Select { x, rows })
    }

    pub fn norm(&mut self, x: Value, by: Normalize) -> Result<Value> {
        let epilogue = Epilogue::default();
        self.add(Norm { x, by, epilogue })
    }

    pub fn matmul(&mut self, x: Value, weight: Value, stack: Stack) -> Result<Value> {
        let branch = Branch {
            weights: vec![weight],
            epilogue: Epilogue::default(),
        };
        self.add(MatMul {
            x,
            norm: None,
            stack,
            branches: vec![branch],
        })
    }

    /// Declares a cache and writes `x`, which has `heads` heads, to it.
    pub fn cached(&mut self, x: Value, heads: usize, window: Window) -> Result<Value> {
        let dim = self[x].width().checked_div(heads).unwrap_or(0);
        let cache = self.add(Cache { heads, dim, window })?;
        self.add(Write { x, cache })
    }
}
