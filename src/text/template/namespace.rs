//! Jinja's `namespace`, made opaque as it is in Python.
//!
//! A namespace is the one value that a template can change, and so can be put inside itself.
//! minijinja's own is a map, which printing or comparing would then descend into until the stack
//! overflows. But only minijinja's own can be assigned to, so it is wrapped in an opaque object,
//! under a random attribute that the `source` module inserts into every assignment.

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Object, ObjectRepr, ValueOrKwargs};
use minijinja::{Error, Value, context};

/// The text that replaces the dot of `ns.name` in an assignment, to reach the wrapped namespace.
pub static INNER_ACCESSOR: LazyLock<String> =
    LazyLock::new(|| format!("._{:x}.", fastrand::u64(..)));

struct Namespace(Value);

pub fn namespace(defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    minijinja::functions::namespace(defaults).map(|inner| Value::from_object(Namespace(inner)))
}

/// Turns each message into a namespace. Some templates that were written for llama.cpp assign to a
/// message's fields, which Jinja2 does not allow.
pub fn with_editable_messages(variables: Value) -> Result<Value, Error> {
    let messages = variables.get_attr("messages")?.try_iter()?;
    let messages = messages.map(|message| namespace(Some(message.into())));
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    Ok(context! { messages, ..variables })
}

impl Object for Namespace {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str() == Some(INNER_ACCESSOR.trim_matches('.')) {
            true => Some(self.0.clone()),
            false => self.0.get_item(key).ok().filter(|it| !it.is_undefined()),
        }
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<Namespace>")
    }
}
