//! Lets the graphs on one device share its copies of their weights.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use kiln_base::lock;
use kiln_ir::{Graph, Op, Weight};

use crate::weights::{WeightId, Weights};

/// A device's copy of a weight. It is freed with the last graph that holds it.
pub struct Resident<T> {
    pub copy: T,
    bytes: usize,
    /// A [`WeightId`] contains an address, so the tensors have to stay mapped while this copy can
    /// still be found by it.
    _source: Weights,
}

type Entries<Form, T> = HashMap<(WeightId, Form), Weak<Resident<T>>>;

/// The copies of weights that are alive on a device. `Form` tells apart the layouts that one weight
/// can have there.
pub struct WeightCache<Form, T>(Mutex<Entries<Form, T>>);

impl<Form, T> Default for WeightCache<Form, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Form: Eq + Hash, T> WeightCache<Form, T> {
    fn entries(&self) -> MutexGuard<'_, Entries<Form, T>> {
        lock(&self.0)
    }

    pub fn get(&self, weights: &Weights, weight: &Weight, form: Form) -> Option<Arc<Resident<T>>> {
        self.entries().get(&(weights.id(weight), form))?.upgrade()
    }

    /// Registers a finished copy, whose size is `bytes`, so that graphs that are loaded later can
    /// share it.
    pub fn insert(
        &self,
        weights: &Weights,
        weight: &Weight,
        form: Form,
        copy: T,
        bytes: usize,
    ) -> Arc<Resident<T>> {
        let _source = weights.clone();
        let resident = Arc::new(Resident {
            copy,
            bytes,
            _source,
        });
        self.entries()
            .insert((weights.id(weight), form), Arc::downgrade(&resident));
        resident
    }

    /// The bytes of the weights of `graph` that are here already.
    pub fn resident_bytes(&self, weights: &Weights, graph: &Graph) -> usize {
        let ids = graph.nodes().iter().filter_map(|node| match &node.op {
            Op::Weight(weight) => Some(weights.id(weight)),
            _ => None,
        });
        let (ids, entries) = (
            ids.collect::<std::collections::HashSet<_>>(),
            self.entries(),
        );
        let own = entries.iter().filter(|((id, _), _)| ids.contains(id));
        own.filter_map(|(_, resident)| Some(resident.upgrade()?.bytes))
            .sum()
    }
}
