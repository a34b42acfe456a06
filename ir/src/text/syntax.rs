//! How each operation is spelled. The spellings are part of the plan format; the Rust names are
//! not.

use super::{Field, Term};
use crate::*;

/// Structs, as `key=term` fields. A field whose key is "" is known by its place.
macro_rules! records {
    ($($type:ident { $($field:ident: $key:literal $(or $default:expr)?),* } $(or $implied:expr)?;)*) => {$(
        impl Field for $type {
            fn to_term(&self) -> Term {
                let mut fields = Vec::new();
                $(write_field(&mut fields, $key, &self.$field, None$(.or(Some($default)))?);)*
                Term::Record(String::new(), fields)
            }

            fn from_term(term: &Term) -> Result<Self, String> {
                let mut fields = Fields::of(term)?;
                let record = Self { $($field: fields.take($key, None$(.or(Some($default)))?)?),* };
                fields.finish(record)
            }

            fn implied() -> Option<Self> {
                None$(.or(Some($implied)))?
            }

            fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
                $(self.$field.each_value(visit);)*
            }
        }
    )*};
}

records! {
    FloatInput { name: "", width: "width" };
    Angles {
        frequencies: "", magnitude: "magnitude" or 1.0, divisors: "divisors", long: "long",
        axes: "axes" or Vec::new(), lag: "lag" or 0
    };
    LongContext { divisors: "", beyond: "beyond" };
    Weight { tensor: "", format: "", stack: "stack" or 1, rows: "rows", cols: "cols", view: "view" };
    RowView { start: "start", len: "len", period: "period" };
    Param { tensor: "", start: "start" or 0, width: "width" };
    Cache { heads: "heads", dim: "dim", window: "window", stride: "stride" or 1 };
    Slot { width: "width" };
    Epilogue { map: "map", rope: "rope", store: "store" } or Epilogue::default();
    Rotation { angles: "", head: "head", pairs: "pairs" };
    Gather { table: "", rows: "", epilogue: "then" };
    Select { x: "", rows: "" };
    Slice { x: "", start: "start", width: "width" };
    Concat { left: "", right: "", heads: "heads" or 1 };
    Unfold {
        x: "", indices: "", channels: "channels", taps: "taps", interleaved: "interleaved"
    };
    Map { expr: "" };
    Norm { x: "", by: "by", epilogue: "then" };
    Normalize { kind: "", eps: "eps", group: "group", gain: "gain", bias: "bias" };
    Rope { x: "", by: "by" };
    Write { x: "", cache: "to" };
    MatMul { x: "", norm: "norm", stack: "stack", branches: "by" };
    Branch { weights: "", epilogue: "then" };
    Attention {
        q: "", keys: "", values: "", value_dim: "value_dim", scale: "scale", soft_cap: "soft_cap",
        sinks: "sinks", bidirectional: "bidirectional", spans: "spans", alibi: "alibi",
        relative_bias: "relative_bias"
    };
    Route {
        logits: "", top: "top", gating: "gating", bias: "bias", groups: "groups",
        normalize: "normalize", given: "given"
    };
    ExpertGroups { count: "count", top: "top", best: "best" };
    Sum { x: "", rows: "rows", epilogue: "then" };
    Conv { x: "", taps: "taps", dilation: "dilation" or 1, slot: "slot", epilogue: "then" };
    Recurrence {
        heads: "heads", key_heads: "key_heads", key_dim: "key_dim", value_dim: "value_dim",
        cyclic: "cyclic"
    };
    SsmScan { xbc: "", dt: "dt", a: "a", d: "d", slot: "slot", shape: "shape" };
    DeltaRule { qkv: "", decay: "decay", beta: "beta", slot: "slot", shape: "shape", eps: "eps" };
    NgramLookup { table: "", tokens: "", is_token: "", slot: "slot", hash: "hash" };
    NgramHash {
        multipliers: "multipliers", offsets: "offsets", sizes: "sizes", boundary: "boundary",
        media: "media"
    };
    Mix {
        x: "", weights: "by", inputs: "inputs" or 1, outputs: "outputs" or 1, epilogue: "then"
    };
    Sinkhorn { x: "", streams: "streams", iterations: "iterations", eps: "eps" };
    Hadamard { x: "", size: "size" };
    Mean { x: "", group: "group" };
    Pool {
        x: "", gates: "gates", bias: "bias", block: "block", overlaps: "overlaps", slot: "slot"
    };
    Indexer {
        q: "", keys: "", weights: "weights", scoring: "scoring", block: "block" or 1, top: "top",
        local: "local" or 0
    };
    SparseAttention { q: "", sets: "", value_dim: "value_dim", scale: "scale", sinks: "sinks" };
    KeySet {
        keys: "", values: "", block: "block" or 1, picks: "picks", whole_blocks: "whole_blocks",
        tail: "tail"
    };
}

/// Enums without fields, as one word each.
macro_rules! keywords {
    ($($type:ident { $($variant:ident: $word:literal),* })*) => {$(
        impl $type {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }

        impl Field for $type {
            fn to_term(&self) -> Term {
                Term::Word(self.name().into())
            }

            fn from_term(term: &Term) -> Result<Self, String> {
                match term {
                    $(Term::Word(word) if word == $word => Ok(Self::$variant),)*
                    _ => expected(&[$($word),*].join(" or ")),
                }
            }
        }
    )*};
}

keywords! {
    Input {
        Tokens: "tokens", Positions: "positions", FloatPositions: "float_positions",
        Segments: "segments", IsToken: "is_token", Spans: "spans", Outputs: "outputs"
    }
    Pairs { Adjacent: "adjacent", Halves: "halves" }
    NormKind { Rms: "rms", Layer: "layer" }
    Gating { Softmax: "softmax", Sigmoid: "sigmoid", SqrtSoftplus: "sqrt_softplus" }
    Scoring { Lightning: "lightning", BlockMax: "block_max" }
    Unary {
        Exp: "exp", Log: "log", Floor: "floor", Sqrt: "sqrt", Tanh: "tanh", Sigmoid: "sigmoid",
        Softplus: "softplus", Silu: "silu", Gelu: "gelu", GeluErf: "gelu_erf"
    }
    Binary { Add: "add", Sub: "sub", Mul: "mul", Div: "div", Min: "min", Max: "max" }
}

macro_rules! operations {
    ($($variant:ident: $name:literal),*) => {
        impl Op {
            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant(_) => $name),* }
            }
        }

        impl Field for Op {
            fn to_term(&self) -> Term {
                match (match self { $(Self::$variant(op) => op.to_term()),* }) {
                    Term::Record(_, fields) => Term::Record(self.name().into(), fields),
                    word => call(self.name(), [word]),
                }
            }

            fn from_term(term: &Term) -> Result<Self, String> {
                match as_call(term) {
                    Some(("input", [(_, word)])) => Input::from_term(word).map(Self::Input),
                    $(Some(($name, _)) => $variant::from_term(term).map(Self::$variant),)*
                    _ => expected("an operation"),
                }
            }

            fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
                match self { $(Self::$variant(op) => op.each_value(visit)),* }
            }
        }

        $(impl From<$variant> for Op {
            fn from(op: $variant) -> Self {
                Self::$variant(op)
            }
        })*
    };
}

operations! {
    Input: "input", FloatInput: "floats",
    Angles: "angles", Weight: "weight", Param: "param", Cache: "cache",
    Slot: "slot", Gather: "gather", Select: "select", Slice: "slice", Concat: "concat",
    Unfold: "unfold", Map: "map",
    Norm: "norm", Rope: "rope", Write: "write", MatMul: "matmul", Attention: "attention",
    Route: "route", Sum: "sum", Conv: "conv", SsmScan: "ssm_scan", DeltaRule: "delta_rule",
    NgramLookup: "ngram_lookup", Mix: "mix", Sinkhorn: "sinkhorn", Mean: "mean", Pool: "pool",
    Indexer: "indexer", SparseAttention: "sparse_attention", Hadamard: "hadamard"
}

impl Field for Expr {
    fn to_term(&self) -> Term {
        match self {
            Self::Const(number) => number.to_term(),
            Self::Value(value) => value.to_term(),
            Self::Raw(index) => Term::Word(format!("${index}")),
            Self::Unary(function, x) => call(function.name(), [x.to_term()]),
            Self::Binary(function, a, b) => call(function.name(), [a.to_term(), b.to_term()]),
        }
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        let word = |word: &str| Term::Word(word.into());
        let argument = |term| Self::from_term(term).map(Box::new);
        Ok(match (term, as_call(term)) {
            (Term::Value(value), _) => Self::Value(*value),
            (Term::Word(raw), _) if raw.starts_with('$') => {
                Self::Raw(Field::from_term(&word(&raw[1..]))?)
            }
            (_, Some((name, [(_, x)]))) => {
                Self::Unary(Field::from_term(&word(name))?, argument(x)?)
            }
            (_, Some((name, [(_, a), (_, b)]))) => {
                Self::Binary(Field::from_term(&word(name))?, argument(a)?, argument(b)?)
            }
            _ => Self::Const(Field::from_term(term)?),
        })
    }

    fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        match self {
            Self::Value(value) => visit(value),
            Self::Unary(_, x) => x.each_value(visit),
            Self::Binary(_, a, b) => [a, b].into_iter().for_each(|x| x.each_value(visit)),
            Self::Const(_) | Self::Raw(_) => {}
        }
    }
}

impl Field for Window {
    fn to_term(&self) -> Term {
        match self {
            Self::All => call("all", []),
            Self::Sliding(size) => call("sliding", [size.to_term()]),
            Self::Chunked(size) => call("chunked", [size.to_term()]),
        }
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        match as_call(term) {
            Some(("all", [])) => Ok(Self::All),
            Some(("sliding", [(_, size)])) => Field::from_term(size).map(Self::Sliding),
            Some(("chunked", [(_, size)])) => Field::from_term(size).map(Self::Chunked),
            _ => expected("sliding(N) or chunked(N)"),
        }
    }

    fn implied() -> Option<Self> {
        Some(Self::All)
    }
}

impl Field for Stack {
    fn to_term(&self) -> Term {
        match self {
            Self::Single => call("single", []),
            Self::Experts(experts) => call("experts", [experts.to_term()]),
            Self::Heads => call("heads", []),
        }
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        match as_call(term) {
            Some(("single", [])) => Ok(Self::Single),
            Some(("experts", [(_, experts)])) => Field::from_term(experts).map(Self::Experts),
            Some(("heads", [])) => Ok(Self::Heads),
            _ => expected("experts(VALUE) or heads()"),
        }
    }

    fn implied() -> Option<Self> {
        Some(Self::Single)
    }

    fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        if let Self::Experts(experts) = self {
            visit(experts);
        }
    }
}

fn expected<T>(what: &str) -> Result<T, String> {
    Err(format!("expected {what}"))
}

fn call<const N: usize>(head: &str, arguments: [Term; N]) -> Term {
    Term::Record(
        head.into(),
        arguments.map(|term| (String::new(), term)).into(),
    )
}

fn as_call(term: &Term) -> Option<(&str, &[(String, Term)])> {
    match term {
        Term::Record(head, fields) => Some((head, fields)),
        _ => None,
    }
}

fn write_field<T: Field>(
    fields: &mut Vec<(String, Term)>,
    key: &str,
    field: &T,
    default: Option<T>,
) {
    if default.or_else(T::implied).as_ref() != Some(field) {
        fields.push((key.into(), field.to_term()));
    }
}

/// The fields of a record that have not been read yet.
struct Fields<'a>(Vec<&'a (String, Term)>);

impl<'a> Fields<'a> {
    fn of(term: &'a Term) -> Result<Self, String> {
        as_call(term).map_or(expected("(...)"), |(_, all)| Ok(Self(all.iter().collect())))
    }

    fn take<T: Field>(&mut self, key: &str, default: Option<T>) -> Result<T, String> {
        let shown = if key.is_empty() { "an operand" } else { key };
        match self.0.iter().position(|(k, _)| k == key) {
            Some(at) => T::from_term(&self.0.remove(at).1).map_err(|e| format!("{shown}: {e}")),
            None => default
                .or_else(T::implied)
                .ok_or_else(|| format!("{shown} is missing")),
        }
    }

    fn finish<T>(self, record: T) -> Result<T, String> {
        match self.0.first() {
            Some((key, _)) if key.is_empty() => Err("there are too many operands".into()),
            Some((key, _)) => Err(format!("`{key}` is unknown or repeated")),
            None => Ok(record),
        }
    }
}
