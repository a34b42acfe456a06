//! The check before a model first runs, on drivers that are right and on ones that are made wrong.

use std::cell::RefCell;

use kiln_backend::conformance::Probe;
use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};

use super::{Emulation, adapter, models};
use crate::Adapter;
use crate::tiers::{Grade, Tier, TierChoice};

#[derive(Default)]
struct Notices(RefCell<Vec<String>>);

impl Progress for Notices {
    fn notice(&self, text: &str) {
        self.0.borrow_mut().push(text.into());
    }
}

/// Returns the tiers that are left of `choice`, and the notices.
fn vet(adapter: &Adapter, choice: &str) -> Result<(String, Vec<String>)> {
    let graph = models::dense(1, &[])
        .text
        .replace("q8_0", "q4_0")
        .parse()
        .unwrap();
    let (probe, notices) = (Probe::new([&graph], Default::default()), Notices::default());
    let vetted = adapter
        .clone()
        .vetted(choice.parse().unwrap(), &probe, &notices)?;
    Ok((vetted.tiers.to_string(), notices.0.take()))
}

fn faulty(adapter: &Adapter, fault: [&'static str; 2]) -> Adapter {
    let emulation = Some(Emulation {
        subgroup: 4,
        widest: 4,
        fault: Some(fault),
    });
    Adapter {
        emulation,
        ..adapter.clone()
    }
}

const WRONG_CORE: [&str; 2] = ["exp(", "exp2("];

#[test]
fn a_tier_that_is_wrong_is_switched_off_with_a_notice_and_stays_off() {
    let Some(adapter) = adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let adapter = adapter.with_cache(Some(folder.path()));
    let (tiers, notices) = vet(
        &faulty(&adapter, ["dot4I8Packed(w.z", "dot4I8Packed(w.y"]),
        "subgroups,int8",
    )
    .unwrap();
    assert_eq!((&tiers[..], notices.len()), ("subgroups", 1));
    assert!(notices[0].contains("fails with int8"), "{notices:?}");

    // Nothing runs the second time, or this driver would fail.
    let (tiers, notices) = vet(&faulty(&adapter, WRONG_CORE), "subgroups,int8").unwrap();
    assert_eq!((&tiers[..], notices.len()), ("subgroups", 1));
    assert!(notices[0].contains("with int8 before"), "{notices:?}");
}

#[test]
fn wrong_core_kernels_are_an_error_of_their_own() {
    let Some(adapter) = adapter() else { return };
    let error = vet(&faulty(&adapter, WRONG_CORE), "none").unwrap_err();
    assert!(
        matches!(error.cause(), Some(Cause::GpuWrong { .. })),
        "{error}"
    );
}

#[test]
fn a_slow_tier_comes_back_by_name_and_a_wrong_one_does_not() {
    let Some(adapter) = adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let adapter = adapter
        .switched("f16".parse().unwrap())
        .unwrap()
        .with_cache(Some(folder.path()));
    let cache = adapter.cache.as_ref().unwrap();
    assert_eq!(vet(&adapter, "auto").unwrap().1, [""; 0]);
    assert!(matches!(
        cache.grade(Tier::F16),
        Some(Grade::Good | Grade::Slow)
    ));
    for (grade, expected) in [
        (Grade::Good, [true, true]),
        (Grade::Slow, [false, true]),
        (Grade::Wrong, [false, false]),
    ] {
        cache.set_grade(Tier::F16, grade);
        let has_f16 = |choice| {
            adapter
                .clone()
                .as_graded(choice)
                .unwrap()
                .tiers
                .has(Tier::F16)
        };
        assert_eq!([TierChoice::Auto, TierChoice::All].map(has_f16), expected);
    }
}
