//! What must run rather than be skipped.

use std::str::FromStr;

use super::suites::{Place, SdkSuite};
use crate::machine::{Feature, Machine};

pub const VARIABLE: &str = "IBCOMM_TEST_REQUIRE";

const WORDS: [&str; 7] = ["verbs", "mpi", "opencl", "cuda", "nvtx", "python", "network"];

#[derive(Clone, Debug, Default)]
pub struct Required {
    all: bool,
    named: Vec<&'static str>,
}

impl FromStr for Required {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut required = Self::default();
        for word in text.split([',', ' ']).filter(|word| !word.is_empty()) {
            match WORDS.iter().find(|known| known.eq_ignore_ascii_case(word)) {
                Some(known) => required.named.push(known),
                None if word.eq_ignore_ascii_case("all") => required.all = true,
                None => {
                    return Err(format!("`{word}` is not `all` or one of {}", WORDS.join(", ")));
                }
            }
        }
        Ok(required)
    }
}

impl Required {
    pub fn includes(&self, word: &str) -> bool {
        self.all || self.named.contains(&word)
    }

    /// Whether it is a failure if this suite can't run. Nothing can install a GPU, so that must be
    /// asked for by name.
    pub fn insists_on(&self, suite: &SdkSuite) -> bool {
        match suite.place {
            Place::Gpu => self.named.contains(&suite.feature.name()),
            _ => self.includes(suite.feature.name()),
        }
    }

    /// The value of [`VARIABLE`] for one suite's tests. Devices are asked for only where the suite
    /// has them: a test on this machine must not fail for want of the guest's.
    pub fn for_tests(&self, suite: Option<&SdkSuite>, machine: &Machine) -> String {
        let own = suite.map(|suite| suite.feature.name());
        let in_guest = suite.is_some_and(|suite| suite.in_guest(machine));
        let applies = |word: &str| {
            let needs_device = word == Feature::Cuda.name()
                || (word == Feature::Verbs.name() && !machine.has_verbs_device());
            own == Some(word) || !(in_guest || needs_device)
        };
        let words = WORDS.into_iter().filter(|word| self.includes(word) && applies(word));
        words.collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suite(feature: Feature, place: Place) -> SdkSuite {
        SdkSuite { feature, place }
    }

    #[test]
    fn only_the_gpu_is_excused_from_all() {
        let insists = |text: &str, place| {
            text.parse::<Required>().unwrap().insists_on(&suite(Feature::Cuda, place))
        };
        assert!(insists("ALL", Place::CudaStandIn));
        assert!(!insists("all", Place::Gpu));
        assert!(insists("all, CUDA", Place::Gpu));
        assert!(!insists("mpi", Place::CudaStandIn));
        assert!("all,gpu".parse::<Required>().unwrap_err().contains("`gpu`"));
    }

    #[test]
    fn tests_are_asked_only_for_devices_that_their_suite_has() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine::probe(ibcomm_probe::Environment::rooted(root.path()));
        let all: Required = "all".parse().unwrap();
        let asked = |feature, place| all.for_tests(Some(&suite(feature, place)), &machine);
        assert_eq!(all.for_tests(None, &machine), "mpi,opencl,nvtx,python,network");
        assert_eq!(asked(Feature::Cuda, Place::CudaStandIn), "mpi,opencl,cuda,nvtx,python,network");
        assert_eq!(asked(Feature::Verbs, Place::VerbsDevice), "verbs");
        assert_eq!(Required::default().for_tests(None, &machine), "");
    }
}
