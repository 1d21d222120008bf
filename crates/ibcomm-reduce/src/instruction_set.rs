//! Which form of the kernels this CPU runs.

use std::fmt;

/// A form of the kernels. All forms give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2 and F16C.
    Avx2,
    /// What every CPU of the architecture has: SSE2 on x86-64, NEON on aarch64.
    Portable,
}

impl InstructionSet {
    /// Every form, the fastest first.
    #[doc(hidden)]
    pub const ALL: [InstructionSet; 3] = [Self::Avx512, Self::Avx2, Self::Portable];

    /// Whether this CPU can run the form.
    #[inline]
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Avx512 => {
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
                }
                Self::Avx2 => has!("avx2") && has!("f16c"),
                Self::Portable => true,
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            self == Self::Portable
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        })
    }
}

/// The form of the kernels that is used on this CPU.
#[inline]
pub fn instruction_set() -> InstructionSet {
    InstructionSet::ALL
        .into_iter()
        .find(|set| set.is_available())
        .unwrap_or(InstructionSet::Portable)
}
