//! The user's claim that INIT reduces to EXPECT: filling from the one, and comparing with the other.

use std::ops::Range;

use anyhow::Result;
use ibcomm::{DataType, Op};

use super::expression::{Expression, Number, Scope};
use crate::element::{self, Differences};

/// Elements evaluated at a time: few enough to stay in the first-level cache.
const BLOCK: usize = 1024;

/// The call that a claim is about.
#[derive(Clone, Copy)]
pub struct Setting {
    pub data_type: DataType,
    pub op: Op,
    pub len: usize,
    pub ranks: usize,
}

pub trait Claim {
    fn fill(&self, rank: usize, array: &mut [u8]) -> Result<()>;

    fn compare(&self, rank: usize, array: &[u8]) -> Result<Differences>;
}

pub fn parse(setting: Setting, init: &str, expect: &str) -> Result<Box<dyn Claim>> {
    Ok(match setting.data_type.is_float() {
        true => Box::new(Expressions::<f64>::parse(setting, init, expect)?),
        false => Box::new(Expressions::<i128>::parse(setting, init, expect)?),
    })
}

struct Expressions<N: Number> {
    setting: Setting,
    init: Expression<N>,
    expect: Expression<N>,
}

/// How a kind of number becomes an element, and how near a result has to be.
trait Stored: Number {
    fn bits(self, data_type: DataType) -> u64;

    /// For each of a block's elements, whose bits are not all as expected, whether it is near enough.
    fn excused(
        claim: &Expressions<Self>,
        indices: Range<usize>,
        found: &[u8],
        expected: &[Self],
    ) -> Result<Vec<bool>>;
}

impl<N: Number> Expressions<N> {
    fn parse(setting: Setting, init: &str, expect: &str) -> Result<Self> {
        let (init, expect) =
            (Expression::parse("INIT", init)?, Expression::parse("EXPECT", expect)?);
        Ok(Self { setting, init, expect })
    }

    fn scope(&self, rank: usize) -> Scope {
        let Setting { data_type, len, ranks, .. } = self.setting;
        Scope { rank, ranks, len, bytes: len * data_type.size() }
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.setting.len;
        (0..len).step_by(BLOCK).map(move |start| start..len.min(start + BLOCK))
    }
}

impl<N: Stored> Claim for Expressions<N> {
    fn fill(&self, rank: usize, array: &mut [u8]) -> Result<()> {
        let data_type = self.setting.data_type;
        for (indices, block) in self.blocks().zip(array.chunks_mut(BLOCK * data_type.size())) {
            let values = self.init.evaluate(self.scope(rank), indices)?;
            element::store(data_type, values.iter().map(|value| value.bits(data_type)), block);
        }
        Ok(())
    }

    fn compare(&self, rank: usize, array: &[u8]) -> Result<Differences> {
        let (data_type, size) = (self.setting.data_type, self.setting.data_type.size());
        let mut differences = Differences::default();
        let mut expected = vec![0; BLOCK * size];
        for (indices, found) in self.blocks().zip(array.chunks(BLOCK * size)) {
            let values = self.expect.evaluate(self.scope(rank), indices.clone())?;
            expected.truncate(found.len());
            element::store(data_type, values.iter().map(|it| it.bits(data_type)), &mut expected);
            if found == expected {
                continue;
            }
            let excused = N::excused(self, indices.clone(), found, &values)?;
            let pairs = found.chunks(size).zip(expected.chunks(size));
            for ((index, (found, expected)), is_excused) in indices.zip(pairs).zip(excused) {
                if found != expected && !is_excused {
                    differences.add(data_type, index, found, expected);
                }
            }
        }
        Ok(differences)
    }
}

impl Stored for i128 {
    fn bits(self, _: DataType) -> u64 {
        self as u64
    }

    fn excused(
        _: &Expressions<Self>,
        _: Range<usize>,
        _: &[u8],
        all: &[Self],
    ) -> Result<Vec<bool>> {
        Ok(vec![false; all.len()])
    }
}

impl Stored for f64 {
    fn bits(self, data_type: DataType) -> u64 {
        element::float_bits(data_type, self)
    }

    /// Allows what rounding the inputs, each step and the result can add up to, and no more.
    fn excused(
        claim: &Expressions<Self>,
        indices: Range<usize>,
        found: &[u8],
        expected: &[Self],
    ) -> Result<Vec<bool>> {
        let Setting { data_type, op, ranks, .. } = claim.setting;
        let rounding = |data_type| 0.5_f64.powi(element::precision(data_type) as i32);
        let (stored, step) = (rounding(data_type), rounding(element::accumulator(data_type)));
        let steps = ranks as f64;
        let relative = match op {
            Op::Sum | Op::Avg => 2.0 * stored + (steps + 1.0) * step,
            Op::Prod => (steps + 1.0) * (stored + step),
            // Only the two expressions, in `f64`, can have rounded differently.
            _ => 2.0 * f64::EPSILON,
        };

        // The terms of a sum may cancel, so its error goes with their size, not with its own.
        let mut scales: Vec<_> = expected.iter().map(|value| value.abs()).collect();
        if matches!(op, Op::Sum | Op::Avg) {
            scales.fill(0.0);
            let weight = if op == Op::Avg { steps.recip() } else { 1.0 };
            for rank in 0..ranks {
                let terms = claim.init.evaluate(claim.scope(rank), indices.clone())?;
                scales.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term.abs());
            }
        }

        let underflow = steps * element::float_value(data_type, 1);
        let is_near = |((found, expected), scale): ((&[u8], &f64), f64)| {
            let found = element::float_value(data_type, element::load(found));
            let error = (found - expected).abs();
            (error.is_finite() && error <= relative * scale + underflow)
                || (found.is_nan() && expected.is_nan())
        };
        Ok(found.chunks(data_type.size()).zip(expected).zip(scales).map(is_near).collect())
    }
}
