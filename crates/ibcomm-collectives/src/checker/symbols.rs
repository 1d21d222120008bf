//! Expressions over the ranks' contributions. Equal expressions have equal ids.

use std::collections::HashMap;

/// Ids below the number of ranks stand for those ranks' contributions.
pub(super) type Symbol = usize;

pub(super) struct Symbols {
    ranks: usize,
    operands: Vec<(Symbol, Symbol)>,
    known: HashMap<(Symbol, Symbol), Symbol>,
}

impl Symbols {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks, operands: Vec::new(), known: HashMap::new() }
    }

    pub(super) fn combine(&mut self, left: Symbol, right: Symbol) -> Symbol {
        *self.known.entry((left, right)).or_insert_with(|| {
            self.operands.push((left, right));
            self.ranks + self.operands.len() - 1
        })
    }

    /// How often each rank's contribution occurs in `symbol`.
    pub(super) fn contributions(&self, symbol: Symbol) -> Vec<usize> {
        // Operands have lower ids than their result, so one descending pass visits each once.
        let mut pending = std::collections::BTreeMap::from([(symbol, 1usize)]);
        let mut counts = vec![0; self.ranks];
        while let Some((symbol, times)) = pending.pop_last() {
            let Some(index) = symbol.checked_sub(self.ranks) else {
                counts[symbol] = times;
                continue;
            };
            for operand in <[Symbol; 2]>::from(self.operands[index]) {
                let count = pending.entry(operand).or_default();
                *count = count.saturating_add(times);
            }
        }
        counts
    }
}
