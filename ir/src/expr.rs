//! The scalar expression language of maps and epilogues.

use std::ops;

use crate::Value;

/// Computes one element of a result from the same element of its operands. An operand that is a
/// vector is the same for every row. One that is `n` times narrower than the result repeats each
/// of its elements `n` times, so a width of 1 scales a row and a width of `heads` scales each head.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    Const(f32),
    Value(Value),
    /// In an epilogue, what the node itself computed: `$0`, and `$1` for a paired weight.
    Raw(usize),
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Exp,
    Log,
    Floor,
    Sqrt,
    Tanh,
    Sigmoid,
    Softplus,
    Silu,
    /// GELU's tanh approximation.
    Gelu,
    GeluErf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

/// One line of a flattened [`Expr`]. Arguments are the indices of earlier lines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    Const(f32),
    Value(Value),
    Raw(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

impl Expr {
    /// The most terms in an expression, which bounds a kernel's registers.
    pub const MAX_TERMS: usize = 48;
    /// The most values that an expression reads, which bounds a kernel's bindings.
    pub const MAX_VALUES: usize = 4;

    pub fn apply(self, function: Unary) -> Self {
        Self::Unary(function, self.into())
    }

    pub fn min(self, other: impl Into<Self>) -> Self {
        Self::Binary(Binary::Min, self.into(), Box::new(other.into()))
    }

    pub fn max(self, other: impl Into<Self>) -> Self {
        Self::Binary(Binary::Max, self.into(), Box::new(other.into()))
    }

    pub fn abs(self) -> Self {
        self.clone().max(self * -1.0)
    }

    /// Rebuilds the tree from the leaves up, passing each term through `rule`.
    pub fn rewrite(&self, rule: &mut impl FnMut(Self) -> Self) -> Self {
        let term = match self {
            Self::Unary(function, x) => x.rewrite(rule).apply(*function),
            Self::Binary(function, a, b) => {
                Self::Binary(*function, a.rewrite(rule).into(), b.rewrite(rule).into())
            }
            leaf => leaf.clone(),
        };
        rule(term)
    }

    /// The expression as a straight line, each distinct term once. The last line is the result.
    pub fn flatten(&self) -> Vec<Instruction> {
        fn emit(expr: &Expr, lines: &mut Vec<Instruction>) -> usize {
            let line = match expr {
                Expr::Const(number) => Instruction::Const(*number),
                Expr::Value(value) => Instruction::Value(*value),
                Expr::Raw(index) => Instruction::Raw(*index),
                Expr::Unary(function, x) => Instruction::Unary(*function, emit(x, lines)),
                Expr::Binary(function, a, b) => {
                    Instruction::Binary(*function, emit(a, lines), emit(b, lines))
                }
            };
            lines.iter().position(|&l| l == line).unwrap_or_else(|| {
                lines.push(line);
                lines.len() - 1
            })
        }
        let mut lines = Vec::new();
        emit(self, &mut lines);
        lines
    }

    /// The values that it reads, each once.
    pub fn values(&self) -> Vec<Value> {
        let value = |line| match line {
            Instruction::Value(value) => Some(value),
            _ => None,
        };
        self.flatten().into_iter().filter_map(value).collect()
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.terms() <= Self::MAX_TERMS && self.values().len() <= Self::MAX_VALUES
    }

    fn terms(&self) -> usize {
        match self {
            Self::Unary(_, x) => 1 + x.terms(),
            Self::Binary(_, a, b) => 1 + a.terms() + b.terms(),
            _ => 1,
        }
    }
}

impl Unary {
    pub fn eval(self, x: f32) -> f32 {
        let x = f64::from(x);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let y = match self {
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Floor => x.floor(),
            Self::Sqrt => x.sqrt(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => sigmoid(x),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Silu => x * sigmoid(x),
            Self::Gelu => {
                let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
                0.5 * x * (1.0 + inner.tanh())
            }
            Self::GeluErf => 0.5 * x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)),
        };
        y as f32
    }
}

impl Binary {
    #[inline(always)]
    pub fn eval(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }
}

impl From<f32> for Expr {
    fn from(number: f32) -> Self {
        Self::Const(number)
    }
}

impl From<Value> for Expr {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl Value {
    pub fn apply(self, function: Unary) -> Expr {
        Expr::from(self).apply(function)
    }
}

macro_rules! operators {
    ($left:ty: $($trait:ident $method:ident),*) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for $left {
            type Output = Expr;
            fn $method(self, right: T) -> Expr {
                Expr::Binary(Binary::$trait, Box::new(self.into()), Box::new(right.into()))
            }
        }
    )*};
}

operators!(Expr: Add add, Sub sub, Mul mul, Div div);
operators!(Value: Add add, Sub sub, Mul mul, Div div);
