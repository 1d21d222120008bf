//! The operations on one lane, free of branches so that they vectorise.

use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;

/// A type that arithmetic is done in.
pub(super) trait Accumulator: Pod {
    const IS_FLOAT: bool;

    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;

    /// Ends an average, which only floats have.
    #[inline(always)]
    fn divided_by(self, _ranks: usize) -> Self {
        self
    }

    /// Replaces any NaN by the canonical one: which payload survives arithmetic differs by CPU.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Accumulator for $integer {
            const IS_FLOAT: bool = false;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($float:ty: $nan:literal),*) => {$(
        impl Accumulator for $float {
            const IS_FLOAT: bool = true;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }

            /// The two comparisons pick different operands only if those are equal or one is NaN.
            /// Merging their bits then gives -0 for zeros of both signs, and keeps a NaN a NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let forward = if self < other { self } else { other };
                let backward = if other < self { other } else { self };
                Self::from_bits(forward.to_bits() | backward.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }

            #[inline(always)]
            fn divided_by(self, ranks: usize) -> Self {
                self / ranks as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }
    )*};
}

floats!(f32: 0x7FC0_0000, f64: 0x7FF8_0000_0000_0000);

/// An operation, as a type.
pub(super) trait Combine<A> {
    fn combine(left: A, right: A) -> A;
}

/// Starts a fold with its first source.
pub(super) struct Replace;

impl<A> Combine<A> for Replace {
    #[inline(always)]
    fn combine(_: A, right: A) -> A {
        right
    }
}

macro_rules! operations {
    ($($name:ident: $method:ident where $bound:path;)*) => {$(
        pub(super) struct $name;

        impl<A: $bound> Combine<A> for $name {
            #[inline(always)]
            fn combine(left: A, right: A) -> A {
                left.$method(right)
            }
        }
    )*};
}

operations! {
    Sum: sum where Accumulator;
    Prod: product where Accumulator;
    Min: least where Accumulator;
    Max: greatest where Accumulator;
    And: bitand where BitAnd<Output = A>;
    Or: bitor where BitOr<Output = A>;
    Xor: bitxor where BitXor<Output = A>;
}
