//! The operations.

use std::fmt;
use std::str::FromStr;

use crate::DataType;

/// How elements are combined.
///
/// It prints in lower case (`sum`), and parses in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least. A NaN wins over every number, and -0 is less than +0.
    Min,
    /// The greatest. A NaN wins over every number, and +0 is greater than -0.
    Max,
    /// The sum divided by the number of contributions. For floats only.
    Avg,
    /// Bitwise and. For integers only.
    And,
    /// Bitwise or. For integers only.
    Or,
    /// Bitwise exclusive or. For integers only.
    Xor,
}

impl Op {
    /// Every operation, in the order of declaration.
    #[doc(hidden)]
    pub const ALL: [Op; 8] =
        [Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg, Self::And, Self::Or, Self::Xor];

    /// Whether the operation is defined on elements of this type.
    pub const fn supports(self, data_type: DataType) -> bool {
        match self {
            Self::Sum | Self::Prod | Self::Min | Self::Max => true,
            Self::Avg => data_type.is_float(),
            Self::And | Self::Or | Self::Xor => !data_type.is_float(),
        }
    }

    /// The operation's own name, then the others that it goes by.
    const fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum"],
            Self::Prod => &["prod", "product"],
            Self::Min => &["min"],
            Self::Max => &["max"],
            Self::Avg => &["avg", "average", "mean"],
            Self::And => &["and", "band"],
            Self::Or => &["or", "bor"],
            Self::Xor => &["xor", "bxor"],
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.names()[0])
    }
}

impl FromStr for Op {
    type Err = crate::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        crate::error::parse("operation", text, &Self::ALL, Self::names)
    }
}
