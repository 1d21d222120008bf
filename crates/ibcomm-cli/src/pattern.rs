//! Test data whose reduction has the same bits in any order, and other bits if a contribution is
//! dropped, doubled or misplaced. (Doubling one cannot change a min, a max, an and or an or.)

use ibcomm::{DataType, Op};
use ibcomm_reduce::internal::reference;

use crate::element::{self, Differences};

/// An array is runs of one tile of this many elements, each rotated by its own amount. Filling and
/// comparing are then as fast as copying, and no shift of the array looks like the array.
const TILE: usize = 4093;

/// The most factors in a product of floats that are not ±1. So many of [`FACTORS`] fit an `f32`.
const MOST_FACTORS: u64 = 8;
const FACTORS: [f64; 6] = [0.625, 0.75, 0.875, 1.25, 1.5, 1.75];

/// What all ranks contribute to one call.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub data_type: DataType,
    pub op: Op,
    pub ranks: usize,
    pub len: usize,
    /// Makes the data differ from that of earlier calls.
    pub seed: u64,
}

/// The contents of one array.
pub struct Contents {
    pattern: Pattern,
    /// The tile twice over, so that each rotation is a slice.
    tiles: Vec<u8>,
}

impl Pattern {
    pub fn contribution(self, rank: usize) -> Contents {
        Contents { pattern: self, tiles: self.tile(rank).repeat(2) }
    }

    pub fn reduction(self) -> Contents {
        let tiles: Vec<_> = (0..self.ranks).map(|rank| self.tile(rank)).collect();
        let tiles = reference::reduce(self.data_type, self.op, &tiles).repeat(2);
        Contents { pattern: self, tiles }
    }

    fn tile(self, rank: usize) -> Vec<u8> {
        let mut tile = vec![0; self.len.clamp(1, TILE) * self.data_type.size()];
        let bits = (0..).map(|index| self.bits(rank as u64, index));
        element::store(self.data_type, bits, &mut tile);
        tile
    }

    fn bits(self, rank: u64, index: u64) -> u64 {
        let ranks = self.ranks as u64;
        let shared = scramble(scramble(self.seed) ^ index);
        let random = scramble(shared ^ scramble(rank));
        // At each index the ranks stand in line from another starting point.
        let turn = (shared % ranks + rank) % ranks;
        if self.data_type.is_float() {
            let magnitude = match self.op {
                Op::Prod if turn < MOST_FACTORS => FACTORS[(random >> 1) as usize % FACTORS.len()],
                Op::Prod => 1.0,
                _ => (1 + (random >> 1) % self.largest_exact_term()) as f64,
            };
            let value = if random & 1 == 0 { magnitude } else { -magnitude };
            return element::float_bits(self.data_type, value);
        }
        // One rank decides each bit. Random ones would soon leave all bits set, or none.
        let own_bits = || (turn..64).step_by(self.ranks).fold(0, |mask, bit| mask | 1 << bit);
        match self.op {
            // Odd factors never reach zero.
            Op::Prod => random | 1,
            Op::Or => random & own_bits(),
            Op::And => !(random & own_bits()),
            _ => random,
        }
    }

    /// Whole numbers up to this are exact in the type, and so is every sum of one from each rank.
    fn largest_exact_term(self) -> u64 {
        let exact = |data_type| 1_u64 << element::precision(data_type);
        exact(self.data_type).min(exact(element::accumulator(self.data_type)) / self.ranks as u64)
    }
}

impl Contents {
    /// Every bit flipped: what an output holds before a call, so that an untouched one shows.
    pub fn inverted(&self) -> Self {
        Self { pattern: self.pattern, tiles: self.tiles.iter().map(|byte| !byte).collect() }
    }

    pub fn write(&self, array: &mut [u8]) {
        for (number, run) in array.chunks_mut(self.tiles.len() / 2).enumerate() {
            run.copy_from_slice(self.run(number, run.len()));
        }
    }

    /// Differences are numbered from `start`.
    pub fn compare(&self, start: usize, array: &[u8], differences: &mut Differences) {
        for (number, run) in array.chunks(self.tiles.len() / 2).enumerate() {
            let expected = self.run(number, run.len());
            differences.compare(self.pattern.data_type, start + number * TILE, run, expected);
        }
    }

    fn run(&self, number: usize, bytes: usize) -> &[u8] {
        let size = self.pattern.data_type.size();
        let rotation = scramble(number as u64) as usize % (self.tiles.len() / 2 / size);
        &self.tiles[rotation * size..][..bytes]
    }
}

/// Mixes bits by two rounds of multiplying and folding.
fn scramble(value: u64) -> u64 {
    let round = |value: u64| {
        let product = u128::from(value ^ 0x2545_F491_4F6C_DD1D) * 0x9E37_79B9_7F4A_7C15;
        product as u64 ^ (product >> 64) as u64
    };
    round(round(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(contents: &Contents) -> Vec<u8> {
        let mut array = vec![0; contents.pattern.len * contents.pattern.data_type.size()];
        contents.write(&mut array);
        array
    }

    fn wrong(contents: &Contents, array: &[u8]) -> u64 {
        let mut differences = Differences::default();
        contents.compare(0, array, &mut differences);
        differences.count
    }

    #[test]
    fn order_does_not_matter_but_every_fault_does() {
        let pairs = DataType::ALL.into_iter().flat_map(|t| Op::ALL.map(|op| (t, op)));
        for (data_type, op) in pairs.filter(|&(data_type, op)| op.supports(data_type)) {
            for ranks in [2, 3, 13] {
                let pattern = Pattern { data_type, op, ranks, len: 200, seed: 7 };
                let inputs: Vec<_> = (0..ranks).map(|r| array(&pattern.contribution(r))).collect();
                let expected = pattern.reduction();
                let wrong_after = |fault: &dyn Fn(&mut Vec<Vec<u8>>)| {
                    let mut inputs = inputs.clone();
                    fault(&mut inputs);
                    let sources: Vec<_> = (inputs.iter())
                        .map(|bytes| reference::Source { bytes, partial: false })
                        .collect();
                    wrong(&expected, &reference::fold(data_type, op, &sources, Some(ranks)))
                };
                assert_eq!(wrong_after(&|inputs| inputs.reverse()), 0, "{pattern:?}");
                assert_eq!(wrong(&expected, &array(&expected.inverted())), 200, "{pattern:?}");
                for rank in 0..ranks {
                    let dropped = wrong_after(&|inputs| drop(inputs.remove(rank)));
                    let moved = wrong_after(&|inputs| inputs[rank].rotate_left(data_type.size()));
                    let doubled = wrong_after(&|inputs| inputs.push(inputs[rank].clone()));
                    let is_idempotent = matches!(op, Op::Min | Op::Max | Op::And | Op::Or);
                    assert!(dropped > 0 && moved > 0, "{pattern:?}, rank {rank}");
                    assert!(doubled > 0 || is_idempotent, "{pattern:?}, rank {rank}");
                }
            }
        }
    }

    #[test]
    fn an_array_that_moved_by_whole_tiles_is_wrong() {
        let (data_type, len) = (DataType::U8, 3 * TILE);
        let contents = Pattern { data_type, op: Op::Sum, ranks: 2, len, seed: 0 }.reduction();
        let mut array = array(&contents);
        assert_eq!(wrong(&contents, &array), 0);
        array.rotate_left(TILE);
        assert!(wrong(&contents, &array) > len as u64 * 9 / 10);
    }
}
