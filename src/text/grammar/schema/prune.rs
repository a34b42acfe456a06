//! Makes sure that whatever a schema's grammar lets the model begin, it can also finish.

use std::collections::HashSet;

use super::address;
use super::normal_form::{ANY, NodeId, Schema, Variant};
use super::reader::{Mode, Reader, cannot_enforce};
use super::strings::StringSchema;
use super::variants::canonical;
use crate::grammar::members::{Count, MAX_SET_LEN};
use crate::grammar::min_length::{self, Alternative};

/// How many values that are too long or endless are mended one by one, before all the rest at once.
const MAX_REPAIRS: usize = 16;
const UNSATISFIABLE: &str = "no value fits this";

impl Reader<'_> {
    pub fn prune(&mut self) {
        let mut is_empty = self.empty_nodes();
        if is_empty[self.schema.root] {
            self.make_satisfiable(&is_empty);
            is_empty = self.empty_nodes();
        }
        for variants in &mut self.schema.nodes {
            variants.retain_mut(|it| !needs(it).iter().any(|need| is_empty[*need.0]));
            let mut seen = HashSet::new();
            variants.retain(|it| !matches!(it, Variant::Const(it) if !seen.insert(canonical(it))));
        }
        self.bound_lengths();
        for node in 0..self.schema.nodes.len() {
            for index in 0..self.schema.nodes[node].len() {
                self.fit_counts(node, index);
            }
        }
        if matches!(self.mode, Mode::Tool(_)) {
            self.keep_objects();
        }
    }

    fn omit_node(&mut self, node: NodeId, problem: &str) {
        let at = self.parts[node].first().map_or(0, |it| address(it.json()));
        self.omissions.add(at, problem);
    }

    /// Finds the nodes without variants, and those whose variants all need such a node.
    fn empty_nodes(&mut self) -> Vec<bool> {
        let nodes = &mut self.schema.nodes;
        let mut users = vec![Vec::new(); nodes.len()];
        for (node, variants) in nodes.iter_mut().enumerate() {
            for (index, variant) in variants.iter_mut().enumerate() {
                (needs(variant).iter()).for_each(|need| users[*need.0].push((node, index)));
            }
        }
        let mut left = Vec::from_iter(nodes.iter().map(Vec::len));
        let mut pending = Vec::from_iter((0..nodes.len()).filter(|&node| left[node] == 0));
        let mut lost = HashSet::new();
        while let Some(empty) = pending.pop() {
            for &(node, _) in users[empty].iter().filter(|&&user| lost.insert(user)) {
                left[node] -= 1;
                pending.extend((left[node] == 0).then_some(node));
            }
        }
        left.into_iter().map(|count| count == 0).collect()
    }

    /// Lets any value stand where the root needs one that nothing fits.
    fn make_satisfiable(&mut self, is_empty: &[bool]) {
        let root = self.schema.root;
        if self.schema.is_empty(root) {
            self.omit_node(root, UNSATISFIABLE);
            self.schema.root = ANY;
            return;
        }
        let (mut pending, mut seen) = (vec![root], HashSet::from([root]));
        while let Some(node) = pending.pop() {
            let mut variant = self.schema.nodes[node][0].clone();
            for (need, _) in needs(&mut variant).into_iter().filter(|it| is_empty[*it.0]) {
                if !self.schema.is_empty(*need) {
                    pending.extend(seen.insert(*need).then_some(*need));
                    continue;
                }
                match self.parts[*need].is_empty() {
                    true => self.omit_node(node, "this requires a member that it also forbids"),
                    false => self.omit_node(*need, UNSATISFIABLE),
                }
                *need = ANY;
            }
            self.schema.nodes[node][0] = variant;
        }
    }

    /// Drops the demands of values that can never end, or whose shortest text is too long.
    fn bound_lengths(&mut self) {
        for repairs in 0.. {
            let rules = Vec::from_iter(self.schema.nodes.iter_mut().map(|variants| {
                let mut alternatives = Vec::from_iter(variants.iter_mut().map(shortest));
                alternatives.resize_with(alternatives.len().max(1), Alternative::default);
                alternatives
            }));
            let lengths = min_length::lengths(&rules);
            let is_faulty = |&node: &usize| lengths[node].is_none_or(|n| n > min_length::MAX_CHARS);
            let mut faulty = Vec::from_iter((0..rules.len()).filter(is_faulty));
            // The shortest of them contains none of the others, so it is the one to blame.
            faulty.sort_by_key(|&node| lengths[node]);
            let Some((node, fault)) = min_length::fault(&rules, faulty.iter().copied()) else {
                return;
            };
            if repairs < MAX_REPAIRS {
                faulty = vec![node];
            }
            for node in faulty {
                self.omit_node(node, &format!("this value {fault}"));
                self.schema.nodes[node].iter_mut().for_each(drop_demands);
            }
        }
    }

    /// Adjusts a container's count to the members that it can really have.
    fn fit_counts(&mut self, node: NodeId, index: usize) {
        let (schema, mut variant) = (&self.schema, self.schema.nodes[node][index].clone());
        let (count, most): (&mut Count, _) = match &mut variant {
            Variant::Array(array) => {
                let end = (0..=array.prefix.len()).find(|&at| schema.is_empty(array.item(at)));
                let mut most = end.map(|end| end as u64);
                let items = schema.variants(array.items);
                let is_set = array.prefix.is_empty()
                    && items.len() <= MAX_SET_LEN
                    && items.iter().all(|it| matches!(it, Variant::Const(_)));
                if most.into_iter().chain(array.count.max).any(|max| max <= 1) {
                    array.unique = None;
                } else if array.unique.is_some() && is_set {
                    most = Some(items.len() as u64);
                } else if let Some(at) = array.unique.take() {
                    self.omissions.add(at, cannot_enforce("uniqueItems"));
                }
                most.into_iter().for_each(|most| array.count.limit(most));
                (&mut array.count, most)
            }
            Variant::Object(object) => {
                object.others.retain(|(_, value)| !schema.is_empty(*value));
                let usable = object
                    .properties
                    .iter()
                    .filter(|it| !schema.is_empty(it.value));
                let most = object.others.is_empty().then(|| usable.count() as u64);
                (&mut object.count, most)
            }
            _ => return,
        };
        if most.is_some_and(|most| count.min > most) {
            count.min = 0;
            self.omit_node(node, "this needs more members than it can have");
        }
        self.schema.nodes[node][index] = variant;
    }

    /// Gives a tool a root that has only objects.
    fn keep_objects(&mut self) {
        let mut objects = Vec::from_iter(self.schema.objects().cloned().map(Variant::Object));
        if objects.is_empty() {
            self.omit_node(self.schema.root, "no object fits this");
            objects.extend(Schema::widest(true).objects().cloned().map(Variant::Object));
        }
        if objects.len() != self.schema.variants(self.schema.root).len()
            || self.schema.objects().next().is_none()
        {
            self.schema.root = self.schema.nodes.len();
            self.schema.nodes.push(objects);
        }
    }
}

/// The nodes that every value of the variant contains, and how often.
fn needs(variant: &mut Variant) -> Vec<(&mut NodeId, u64)> {
    match variant {
        Variant::Array(array) => {
            let more = array.count.min.saturating_sub(array.prefix.len() as u64);
            let first = array.prefix.iter_mut().take(array.count.min as usize);
            let rest = (more > 0).then_some((&mut array.items, more));
            first.map(|it| (it, 1)).chain(rest).collect()
        }
        Variant::Object(object) => {
            let required = object.properties.iter_mut().filter(|it| it.is_required);
            required.map(|it| (&mut it.value, 1)).collect()
        }
        _ => Vec::new(),
    }
}

fn shortest(variant: &mut Variant) -> Alternative {
    let own = match &*variant {
        Variant::Const(value) => value.as_str().map_or(0, str::len),
        Variant::String(string) => {
            let forced = string.patterns.iter().filter_map(|it| it.min_len()).max();
            forced.unwrap_or(0)
        }
        Variant::Object(object) => object.required().map(|it| it.name.len()).sum(),
        Variant::Number(_) | Variant::Array(_) => 0,
    };
    let mut alternative = Alternative::of_chars(own + 1);
    for (node, times) in needs(variant) {
        alternative.add(Alternative::of_rule(*node), times);
    }
    alternative
}

fn drop_demands(variant: &mut Variant) {
    match variant {
        Variant::Array(array) => array.count.min = 0,
        Variant::Object(object) => {
            object.count = Count::default();
            (object.properties.iter_mut()).for_each(|it| it.is_required = false);
        }
        _ if variant.is_string() => *variant = Variant::String(StringSchema::default()),
        _ => {}
    }
}
