//! A schema without references and combinators: each node is a union of variants of one type each.

use std::ops::Range;

use serde_json::Value;

use super::numbers::NumberSchema;
use super::strings::StringSchema;
use super::writer::KeyOrder;
use crate::grammar::members::Count;

pub type NodeId = usize;

/// The node that every value fits.
pub const ANY: NodeId = 0;
/// A node that no value fits.
pub const NEVER: NodeId = 1;

pub struct Schema {
    /// Once the reader has finished, some value fits each variant.
    pub(super) nodes: Vec<Vec<Variant>>,
    pub root: NodeId,
}

#[derive(Clone)]
pub enum Variant {
    /// A scalar. A constant array or object is a variant of its type, with constants inside.
    Const(Value),
    Number(NumberSchema),
    String(StringSchema),
    Array(ArraySchema),
    Object(ObjectSchema),
}

#[derive(Clone, Default)]
pub struct ArraySchema {
    pub prefix: Vec<NodeId>,
    pub items: NodeId,
    pub count: Count,
    /// The address of `uniqueItems`. The reader leaves it only where the items are a few constants.
    pub unique: Option<usize>,
}

#[derive(Clone, Default)]
pub struct ObjectSchema {
    /// A key that is forbidden is listed too, with a node that no value fits.
    pub properties: Vec<Property>,
    /// The keys that are not listed, in classes that do not overlap, each with its values.
    pub others: Vec<(StringSchema, NodeId)>,
    pub count: Count,
    /// Whether the schema allows any other key, although the grammar writes none.
    pub is_closed_by_default: bool,
}

#[derive(Clone)]
pub struct Property {
    pub name: String,
    pub value: NodeId,
    pub is_required: bool,
}

impl Schema {
    /// The schema that every value fits, or every object.
    pub(super) fn widest(has_only_objects: bool) -> Self {
        let object = Variant::Object(ObjectSchema {
            others: vec![(StringSchema::default(), ANY)],
            ..ObjectSchema::default()
        });
        let any = vec![
            Variant::Const(Value::Null),
            Variant::Const(true.into()),
            Variant::Const(false.into()),
            Variant::Number(NumberSchema::default()),
            Variant::String(StringSchema::default()),
            Variant::Array(ArraySchema::default()),
            object.clone(),
        ];
        let (mut nodes, mut root) = (vec![any, Vec::new()], ANY);
        if has_only_objects {
            root = nodes.len();
            nodes.push(vec![object]);
        }
        Self { nodes, root }
    }

    pub fn variants(&self, node: NodeId) -> &[Variant] {
        &self.nodes[node]
    }

    pub fn is_empty(&self, node: NodeId) -> bool {
        self.nodes[node].is_empty()
    }

    /// The variants of the root that are objects.
    pub fn objects(&self) -> impl Iterator<Item = &ObjectSchema> {
        self.objects_of(self.root)
    }

    pub fn objects_of(&self, node: NodeId) -> impl Iterator<Item = &ObjectSchema> {
        (self.nodes[node].iter()).filter_map(|variant| match variant {
            Variant::Object(object) => Some(object),
            _ => None,
        })
    }

    /// Gives each variant of the root a node of its own, and returns those.
    pub fn split_root(&mut self) -> Range<NodeId> {
        let (first, variants) = (self.nodes.len(), self.nodes[self.root].clone());
        self.nodes.extend(variants.into_iter().map(|it| vec![it]));
        first..self.nodes.len()
    }

    /// The values of a node, if they are all scalar constants.
    pub fn constants(&self, node: NodeId) -> Option<Vec<&Value>> {
        let values = self.nodes[node].iter().map(|variant| match variant {
            Variant::Const(value) => Some(value),
            _ => None,
        });
        values.collect()
    }

    pub fn fits(&self, node: NodeId, value: &Value) -> bool {
        /// Overlapping variants that contain each other take exponential time to rule out.
        const MAX_STEPS: usize = 1 << 22;
        self.fits_within(node, value, &mut { MAX_STEPS })
    }

    fn fits_within(&self, node: NodeId, value: &Value, steps: &mut usize) -> bool {
        let fits = |variant: &Variant| {
            *steps = steps.saturating_sub(1);
            match (variant, value) {
                _ if *steps == 0 => false,
                (Variant::Array(array), Value::Array(items)) => {
                    let is_new = |index: usize| !items[..index].contains(&items[index]);
                    array.count.contains(items.len())
                        && (items.iter().enumerate()).all(|(index, item)| {
                            self.fits_within(array.item(index), item, steps)
                                && (array.unique.is_none() || is_new(index))
                        })
                }
                (Variant::Object(object), Value::Object(map)) => {
                    object.count.contains(map.len())
                        && object.required().all(|it| map.contains_key(&it.name))
                        && (map.iter())
                            .all(|(key, item)| self.fits_within(object.value(key), item, steps))
                }
                _ => variant.fits_scalar(value),
            }
        };
        node == ANY || self.nodes[node].iter().any(fits)
    }

    /// Estimates how many of llguidance's symbols the schema's rules take.
    pub(super) fn symbols(&self, order: KeyOrder) -> usize {
        let per_property = if order == KeyOrder::Any { 1 } else { 2 };
        let of_variant = |variant: &Variant| match variant {
            Variant::Const(_) => 0,
            Variant::Number(number) => 2 * usize::from(number.is_bounded()),
            Variant::String(string) => 3 * usize::from(!string.is_plain()),
            // A repetition is built by repeated doubling.
            Variant::Array(array) => {
                let count = array.count.max.unwrap_or(array.count.min);
                4 + 2 * array.prefix.len() + 3 * (count + 1).ilog2() as usize
            }
            Variant::Object(it) => 4 + per_property * (it.properties.len() + it.others.len()),
        };
        let of_node = |variants: &Vec<Variant>| match variants.iter().map(of_variant).sum() {
            0 => usize::from(matches!(variants.first(), Some(Variant::Const(_)))),
            sum => sum,
        };
        self.nodes[NEVER + 1..].iter().map(of_node).sum()
    }
}

impl Variant {
    pub fn is_string(&self) -> bool {
        matches!(self, Self::String(_) | Self::Const(Value::String(_)))
    }

    pub fn is_container(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Object(_))
    }

    pub(super) fn fits_scalar(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Const(Value::Number(a)), Value::Number(b)) => a.as_f64() == b.as_f64(),
            (Self::Const(only), _) => only == value,
            (Self::Number(number), _) => value.as_f64().is_some_and(|n| number.fits(n)),
            (Self::String(string), Value::String(text)) => string.fits(text),
            _ => false,
        }
    }
}

impl ArraySchema {
    pub fn item(&self, index: usize) -> NodeId {
        self.prefix.get(index).copied().unwrap_or(self.items)
    }
}

impl ObjectSchema {
    pub fn required(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|it| it.is_required)
    }

    pub fn listed(&self, key: &str) -> Option<NodeId> {
        let property = self.properties.iter().find(|it| it.name == key);
        property.map(|it| it.value)
    }

    pub fn value(&self, key: &str) -> NodeId {
        let other = || self.others.iter().find(|(keys, _)| keys.fits(key));
        self.listed(key)
            .unwrap_or_else(|| other().map_or(NEVER, |it| it.1))
    }
}
