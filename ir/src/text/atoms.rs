//! The spelling of numbers, strings, values and containers.

use std::str::FromStr;

use super::{Field, Term};
use crate::Value;

fn word<T: FromStr>(term: &Term, what: &str) -> Result<T, String> {
    let parsed = match term {
        Term::Word(word) => word.parse().ok(),
        _ => None,
    };
    parsed.ok_or_else(|| format!("expected {what}"))
}

impl Field for usize {
    fn to_term(&self) -> Term {
        Term::Word(self.to_string())
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        word::<u32>(term, "a count").map(|count| count as usize)
    }
}

impl Field for u64 {
    fn to_term(&self) -> Term {
        Term::Word(self.to_string())
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        word(term, "an integer")
    }
}

impl Field for f32 {
    fn to_term(&self) -> Term {
        // The shortest digits that read back as the same number.
        Term::Word(format!("{self:?}"))
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        word(term, "a number")
    }
}

impl Field for bool {
    fn to_term(&self) -> Term {
        Term::Word(self.to_string())
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        word(term, "true or false")
    }

    fn implied() -> Option<Self> {
        Some(false)
    }
}

impl Field for String {
    fn to_term(&self) -> Term {
        Term::Text(self.clone())
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        match term {
            Term::Text(text) => Ok(text.clone()),
            _ => Err("expected a string".into()),
        }
    }
}

impl Field for Value {
    fn to_term(&self) -> Term {
        Term::Value(*self)
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        match term {
            Term::Value(value) => Ok(*value),
            _ => Err("expected a value".into()),
        }
    }

    fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        visit(self);
    }
}

impl<T: Field> Field for Option<T> {
    fn to_term(&self) -> Term {
        self.as_ref().expect("`None` is left out").to_term()
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        T::from_term(term).map(Some)
    }

    fn implied() -> Option<Self> {
        Some(None)
    }

    fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        self.iter_mut().for_each(|item| item.each_value(visit));
    }
}

impl<T: Field> Field for Vec<T> {
    fn to_term(&self) -> Term {
        Term::List(self.iter().map(T::to_term).collect())
    }

    fn from_term(term: &Term) -> Result<Self, String> {
        match term {
            Term::List(items) => items.iter().map(T::from_term).collect(),
            _ => Err("expected [...]".into()),
        }
    }

    fn each_value(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        self.iter_mut().for_each(|item| item.each_value(visit));
    }
}
