//! Checks the CPU's fastest instruction set against the portable one, before a model runs on it.
//! Emulators and hypervisors have offered instructions that they then got wrong. It takes a few
//! milliseconds, so nothing is cached.

use kiln_backend::conformance::{ConformanceCase, Probe, RunStep};
use kiln_base::Result;
use kiln_base::progress::Progress;
use kiln_cpu::{Cpu, CpuDevice, CpuOptions, InstructionSet};

/// One token, a few, and enough for the kernels of a prefill.
const STEPS: &[[usize; 2]] = &[[1, 0], [3, 2], [18, 0]];

/// Returns the first instruction set, from `chosen` on, that agrees with the portable one.
pub fn vetted(
    chosen: InstructionSet,
    probe: &Probe,
    progress: &dyn Progress,
) -> Result<InstructionSet> {
    first_right(chosen, &probe.case(STEPS), progress, load)
}

fn load(case: &ConformanceCase, tier: InstructionSet) -> Result<Cpu> {
    let (program, options) = (
        case.program(true),
        CpuOptions {
            tier,
            ..CpuOptions::with_threads(1)
        },
    );
    CpuDevice::new(options).load(&program, &case.weights(&program), &case.capacity)
}

fn first_right(
    chosen: InstructionSet,
    case: &ConformanceCase,
    progress: &dyn Progress,
    load: impl Fn(&ConformanceCase, InstructionSet) -> Result<Cpu>,
) -> Result<InstructionSet> {
    let mut tiers = InstructionSet::available();
    let portable = tiers.pop().expect("there is always one");
    let mut reference = load(case, portable)?;
    let expected = case.try_feed(STEPS, |step| reference.run(step))?;
    for tier in tiers
        .into_iter()
        .skip_while(|tier| tier.name() != chosen.name())
    {
        match case.compare(&expected, &Probe::TOLERANCE, &mut load(case, tier)?) {
            Ok(()) => return Ok(tier),
            Err(fault) => progress.notice(&format!(
                "warning: this processor gives wrong results with {} ({fault}), so it runs without",
                tier.name()
            )),
        }
    }
    Ok(portable)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use kiln_backend::conformance::{CaseSpec, cases};
    use kiln_backend::{CacheType, CacheTypes};

    use super::*;

    struct Notices(Cell<usize>);

    impl Progress for Notices {
        fn notice(&self, _: &str) {
            self.0.set(self.0.get() + 1);
        }
    }

    #[test]
    fn every_kind_of_model_passes_with_every_type_of_cache() {
        let types = CacheType::ALL.into_iter().cycle();
        let best = InstructionSet::available()[0];
        for (spec, ty) in cases().into_iter().zip(types) {
            let probe = Probe::new(
                [&spec.text.parse().unwrap()],
                CacheTypes {
                    keys: ty,
                    values: ty,
                },
            );
            let tier = vetted(best, &probe, &Notices(Cell::new(0))).unwrap();
            assert_eq!(tier.name(), best.name(), "{}", spec.name);
        }
    }

    #[test]
    fn an_instruction_set_that_is_wrong_gives_way_to_the_next_with_a_notice() {
        let tiers = InstructionSet::available();
        let model = cases()
            .into_iter()
            .find(|spec| spec.name == "mixed-ffn")
            .unwrap();
        let case = Probe::new([&model.text.parse().unwrap()], CacheTypes::default()).case(STEPS);
        let text = case.spec.text.replace("tanh(", "sigmoid(");
        let wrong = ConformanceCase::new(CaseSpec {
            text,
            ..case.spec.clone()
        });
        let load = |case: &_, tier: InstructionSet| {
            load(
                if tier.name() == tiers[0].name() {
                    &wrong
                } else {
                    case
                },
                tier,
            )
        };
        let notices = Notices(Cell::new(0));
        let tier = first_right(tiers[0], &case, &notices, load).unwrap();
        assert_eq!((tier.name(), notices.0.get()), (tiers[1].name(), 1));
    }
}
