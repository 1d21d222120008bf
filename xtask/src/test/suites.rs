//! The suites of `cargo xtask test`.

use crate::machine::{Feature, Machine, Obstacle, need};
use crate::softroce::Guests;

pub struct Suite {
    pub name: &'static str,
    pub kind: Kind,
}

pub enum Kind {
    /// `cargo test`, with these arguments.
    Cargo(&'static [&'static str]),
    Sdk(SdkSuite),
    /// C and C++ programs, on what `cargo xtask install` lays out.
    C,
    /// pytest, on the Python package.
    Python,
}

/// The tests of one feature.
pub struct SdkSuite {
    pub feature: Feature,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Here,
    /// Here if there is a verbs device, else in a Soft-RoCE guest.
    VerbsDevice,
    /// Here, with the test-only `libcuda.so.1` in place of a driver.
    CudaStandIn,
    Gpu,
}

pub const SUITES: &[Suite] = &[
    Suite { name: "default", kind: Kind::Cargo(&[]) },
    Suite { name: "xtask", kind: Kind::Cargo(&["-p", "xtask"]) },
    sdk("mpi", Feature::Mpi, Place::Here),
    sdk("opencl", Feature::Opencl, Place::Here),
    sdk("nvtx", Feature::Nvtx, Place::Here),
    sdk("verbs", Feature::Verbs, Place::VerbsDevice),
    sdk("cuda-stand-in", Feature::Cuda, Place::CudaStandIn),
    sdk("cuda", Feature::Cuda, Place::Gpu),
    Suite { name: "c", kind: Kind::C },
    Suite { name: "python", kind: Kind::Python },
];

const fn sdk(name: &'static str, feature: Feature, place: Place) -> Suite {
    Suite { name, kind: Kind::Sdk(SdkSuite { feature, place }) }
}

impl SdkSuite {
    pub fn available(&self, machine: &Machine) -> Result<(), Obstacle> {
        match self.place {
            Place::CudaStandIn => machine.compiles(self.feature),
            Place::Gpu => machine.compiles(self.feature).and(need(machine.has_gpu(), "no GPU")),
            Place::VerbsDevice => {
                machine.runs(self.feature)?;
                if self.in_guest(machine) { Guests::available(&machine.env) } else { Ok(()) }
            }
            Place::Here => {
                machine.runs(self.feature)?;
                let launcher = machine.mpi.as_ref().is_ok_and(|mpi| mpi.launcher().is_some());
                need(launcher || self.feature != Feature::Mpi, "MPI has no launcher")
            }
        }
    }

    pub fn in_guest(&self, machine: &Machine) -> bool {
        self.place == Place::VerbsDevice && !machine.has_verbs_device()
    }
}
