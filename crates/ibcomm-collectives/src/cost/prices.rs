//! What links and reductions cost, in nanoseconds. Only the ratios decide anything.

/// A kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the kinds of link")]
pub enum Network {
    SharedMemory,
    Verbs,
    Tcp,
}

/// What one kind of link costs.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    /// The latency of a message.
    pub round: f64,
    /// How long a message keeps its sender and its receiver busy, half each.
    pub message: f64,
    /// How long a byte occupies an adapter, or within a host the rank that takes it.
    pub byte: f64,
    /// What a byte costs more, for each doubling of the peers that send to one rank at once.
    pub incast: f64,
}

/// The cost of one byte of a reduction's operands and result, or of a copy's source and target.
pub const REDUCED_BYTE: f64 = 0.02;
/// The cost of starting one copy.
pub const COPY: f64 = 20.0;
/// The latency of the further switches that lie between rails of different numbers.
pub const RAIL_CHANGE: f64 = 600.0;

impl Network {
    /// The shortest message that its links lend. A shorter one is copied by its sender.
    pub fn shortest_loan(self) -> usize {
        match self {
            Self::SharedMemory => 4 << 10,
            Self::Verbs => 8 << 10,
            Self::Tcp => usize::MAX,
        }
    }

    /// What its links cost.
    pub fn prices(self) -> Prices {
        match self {
            Self::SharedMemory => Prices { round: 250.0, message: 60.0, byte: 0.1, incast: 0.0 },
            Self::Verbs => Prices { round: 2e3, message: 250.0, byte: 0.08, incast: 0.005 },
            Self::Tcp => Prices { round: 15e3, message: 5e3, byte: 0.4, incast: 0.05 },
        }
    }
}
