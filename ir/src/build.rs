//! Adds nodes to a graph: any node through [`Graph::push`], and unfused ones through shorthands.

use crate::*;

impl Graph {
    /// Adds a node if the typing rules accept it, and returns its results.
    pub fn push(&mut self, mut op: Op) -> Result<&[Value]> {
        let operands = op.operands();
        let types = if self.nodes().len() == Self::MAX_NODES {
            Err(format!("the graph has over {} nodes", Self::MAX_NODES))
        } else if operands.iter().any(|v| v.index() >= self.value_count()) {
            Err("an operand is not defined yet".into())
        } else {
            infer::result_types(self, &op)
        };
        let types = types.map_err(|fault| self.invalid(self.value_count(), &op, fault))?;

        self.append(op, operands, types)
    }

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
        let cache = self.add(Cache {
            heads,
            dim,
            window,
            stride: 1,
        })?;
        self.add(Write { x, cache })
    }

    /// Declares a cache of one head that keeps the last position of each `block`, and writes `x` to
    /// it.
    pub fn cached_blocks(&mut self, x: Value, block: usize) -> Result<Value> {
        let cache = self.add(Cache {
            heads: 1,
            dim: self[x].width(),
            window: Window::All,
            stride: 1 << block.trailing_zeros().min(PAGE.ilog2()),
        })?;
        self.add(Write { x, cache })
    }
}
