//! Linear layers: matmuls with a weight, or with one part of a fused weight.

use kiln_base::Result;
use kiln_ir::{Expr, Input, Param, RowView, Stack, Value, Weight};

use crate::models::net::Net;

/// The tensor `NAME.weight`, with `NAME.scale` and `NAME.bias` if the file has them.
#[derive(Clone, Copy)]
pub struct Linear<'n> {
    pub name: &'n str,
    /// For a part of a fused weight, the rows of each matrix that it has, and how many runs they
    /// form.
    part: Option<(RowView, usize)>,
    /// The number of matrices to cut all the tensor's rows into, whatever its shape.
    stack: Option<usize>,
}

impl<'n> From<&'n str> for Linear<'n> {
    fn from(name: &'n str) -> Self {
        Self {
            name,
            part: None,
            stack: None,
        }
    }
}

impl<'n> Linear<'n> {
    /// The parts of a fused weight whose rows are `lens[0]` of the first part, `lens[1]` of the
    /// second and so on, with that pattern repeated `runs` times.
    pub fn parts<const N: usize>(name: &'n str, lens: [usize; N], runs: usize) -> [Self; N] {
        let (period, mut end) = (lens.iter().sum(), 0);
        lens.map(|len| {
            let start = end;
            end += len;
            let part = Some((RowView { start, len, period }, runs));
            Self {
                part,
                ..name.into()
            }
        })
    }

    /// A weight whose rows are `stack` matrices, whatever the shape of its tensor.
    pub fn stacked(name: &'n str, stack: usize) -> Self {
        let stack = Some(stack);
        Self {
            stack,
            ..name.into()
        }
    }
}

impl Net<'_> {
    /// The number of rows in each matrix of `NAME.weight`.
    pub fn rows(&mut self, name: &str) -> Result<usize> {
        Ok(self.matrix(&format!("{name}.weight"))?.rows)
    }

    pub fn check_rows(&mut self, name: &str, expected: usize) -> Result<()> {
        match self.rows(name)? {
            rows if rows == expected => Ok(()),
            rows => Err(self.source.bad_tensor(
                &format!("{name}.weight"),
                &format!("has {rows} rows where the keys call for {expected}"),
            )),
        }
    }

    /// Like [`Linear::parts`], but checks that the parts make up the whole weight.
    pub fn split<'n, const N: usize>(
        &mut self,
        name: &'n str,
        lens: [usize; N],
        runs: usize,
    ) -> Result<[Linear<'n>; N]> {
        self.check_rows(name, lens.iter().sum::<usize>().saturating_mul(runs))?;
        Ok(Linear::parts(name, lens, runs))
    }

    pub fn linear<'n>(&mut self, x: Value, linear: impl Into<Linear<'n>>) -> Result<Value> {
        self.matmul(x, linear.into(), Stack::Single)
    }

    pub fn matmul(&mut self, x: Value, linear: Linear, stack: Stack) -> Result<Value> {
        let mut weight = self.matrix(&format!("{}.weight", linear.name))?;
        let input_range = self.range_of(linear, "input")?;
        let x = self.clip(x, input_range)?;
        // A map is fused into the last of its operands, so the matmul has to be added last.
        let scale = self.scale_of(linear, &weight, stack)?;
        let bias = self.bias_of(linear, &weight, stack)?;
        let output_range = self.range_of(linear, "output")?;
        if let Some((view, runs)) = linear.part {
            (weight.view, weight.rows) = (Some(view), view.len * runs);
        }
        if let Some(stack) = linear.stack {
            let rows = weight.stack * weight.rows;
            if !rows.is_multiple_of(stack) {
                let fault = format!("is not {stack} matrices");
                return Err(self
                    .source
                    .bad_tensor(&format!("{}.weight", linear.name), &fault));
            }
            (weight.stack, weight.rows) = (stack, rows / stack);
        }
        let weight = self.graph.add(weight)?;
        let mut y = self.graph.matmul(x, weight, stack)?;
        if let Some(scale) = scale {
            y = self.map(Expr::from(y) * scale)?;
        }
        let y = bias.map_or(Ok(y), |bias| self.add(y, bias))?;
        self.clip(y, output_range)
    }

    /// The least and the most of a layer's input or output, if it clips them, as in Gemma 4's towers.
    fn range_of(&mut self, linear: Linear, side: &str) -> Result<Option<[Value; 2]>> {
        let [min, max] = ["min", "max"].map(|end| format!("{}.{side}_{end}", linear.name));
        let min = self.optional_param(&min)?;
        min.map(|min| Ok([min, self.param(&max)?])).transpose()
    }

    fn clip(&mut self, x: Value, range: Option<[Value; 2]>) -> Result<Value> {
        range.map_or(Ok(x), |[min, max]| {
            self.map(Expr::from(x).max(min).min(max))
        })
    }

    /// The scale of each matrix, if any: NVFP4's per-tensor scale, or Gemma 4's scale of each
    /// expert.
    fn scale_of(&mut self, linear: Linear, weight: &Weight, stack: Stack) -> Result<Option<Value>> {
        let name = format!("{}.scale", linear.name);
        if !self.source.has(&name) {
            return Ok(None);
        }
        let scales = self.vector(&name)?;
        if scales.width != weight.stack {
            return Err(self.source.bad_tensor(&name, "does not fit its weight"));
        }
        let Stack::Experts(experts) = stack else {
            return Ok(Some(self.graph.add(scales)?));
        };
        let column = Weight {
            stack: 1,
            rows: scales.width,
            cols: 1,
            ..self.matrix(&name)?
        };
        let column = self.graph.add(column)?;
        Ok(Some(self.graph.gather(column, experts)?))
    }

    fn bias_of(&mut self, linear: Linear, weight: &Weight, stack: Stack) -> Result<Option<Value>> {
        let name = format!("{}.bias", linear.name);
        if !self.source.has(&name) {
            return Ok(None);
        }
        let whole = self.vector(&name)?;
        let fits = whole.width == weight.stack * weight.rows;
        Ok(Some(match (stack, linear.part) {
            (Stack::Experts(experts), None) if fits => self.lookup(&name, experts)?,
            (Stack::Experts(_), Some((view, runs))) if fits => {
                // A lookup cannot take a part of a row. So each expert's biases are a matrix of one
                // column, which has a view as its weight does, and that is multiplied by 1.
                let column = Weight {
                    stack: weight.stack,
                    rows: view.len * runs,
                    cols: 1,
                    view: Some(view),
                    ..self.matrix(&name)?
                };
                let position = self.graph.add(Input::FloatPositions)?;
                let one = self.map(Expr::from(position).min(1.0).max(1.0))?;
                let column = self.graph.add(column)?;
                self.graph.matmul(one, column, stack)?
            }
            (Stack::Single, None) if fits => self.graph.add(whole)?,
            (Stack::Single, Some((RowView { start, len, .. }, 1))) if fits => {
                self.graph.add(Param {
                    start,
                    width: len,
                    ..whole
                })?
            }
            _ => return Err(self.source.bad_tensor(&name, "does not fit its weight")),
        }))
    }
}
