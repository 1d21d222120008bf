//! Expressions, evaluated for a block of indices at a time so that interpreting them costs little.

use std::fmt::Debug;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use exmex::{BinOp, Express, FlatEx, MakeOperators, MatchLiteral, Operator};

const VARIABLES: [&str; 5] = ["p", "np", "i", "n", "nb"];
const WRONG_ARGUMENTS: &str = "min, max and xor take two arguments, and nothing else takes a comma";
/// exmex's own calls with two arguments don't nest, so a comma becomes this operator.
const COMMA: &str = ";";

/// How tightly operators bind, the loosest first. The order is C's.
enum Binding {
    Comma,
    Or,
    And,
    Shift,
    Sum,
    Product,
    Power,
}

/// What expressions compute in: `i128` for the integer types, `f64` for the others.
pub trait Number: Copy + Debug + Default + 'static {
    fn from_count(count: usize) -> Self;

    fn from_literal(text: &str) -> Result<Self, String>;

    fn operators<'a>() -> Vec<Operator<'a, Values<Self>>>;
}

/// A value for each index of a block.
#[derive(Clone, Debug)]
pub enum Values<N> {
    Same(N),
    Each(Vec<N>),
    /// The arguments of a function of two.
    Pair(Box<(Self, Self)>),
    /// For the reason given.
    Undefined(&'static str),
}

impl<N: Number> Values<N> {
    fn map(self, apply: impl Fn(N) -> N) -> Self {
        self.zip(Self::default(), |value, _| apply(value))
    }

    fn zip(self, right: Self, apply: impl Fn(N, N) -> N) -> Self {
        Self::Each(match (self, right) {
            (Self::Undefined(why), _) | (_, Self::Undefined(why)) => return Self::Undefined(why),
            (Self::Pair(_), _) | (_, Self::Pair(_)) => return Self::Undefined(WRONG_ARGUMENTS),
            (Self::Same(a), Self::Same(b)) => return Self::Same(apply(a, b)),
            (Self::Same(a), Self::Each(b)) => b.into_iter().map(|b| apply(a, b)).collect(),
            (Self::Each(a), Self::Same(b)) => a.into_iter().map(|a| apply(a, b)).collect(),
            (Self::Each(a), Self::Each(b)) => {
                a.into_iter().zip(b).map(|(a, b)| apply(a, b)).collect()
            }
        })
    }

    fn combine(self, apply: impl Fn(N, N) -> N) -> Self {
        let Self::Pair(pair) = self else { return Self::Undefined(WRONG_ARGUMENTS) };
        pair.0.zip(pair.1, apply)
    }

    fn require(self, holds: impl Fn(N) -> bool, otherwise: &'static str) -> Self {
        match &self {
            Self::Same(value) if !holds(*value) => Self::Undefined(otherwise),
            Self::Each(all) if !all.iter().copied().all(holds) => Self::Undefined(otherwise),
            _ => self,
        }
    }
}

impl<N: Number> Default for Values<N> {
    fn default() -> Self {
        Self::Same(N::default())
    }
}

impl<N: Number> FromStr for Values<N> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        N::from_literal(text).map(Self::Same)
    }
}

type Binary<N> = fn(Values<N>, Values<N>) -> Values<N>;

fn infix<N: Number>(binding: Binding, apply: Binary<N>) -> BinOp<Values<N>> {
    // exmex would regroup a commutative operator, past a division too.
    BinOp { apply, prio: binding as i64, is_commutative: false }
}

fn binary<N: Number>(name: &str, binding: Binding, apply: Binary<N>) -> Operator<'_, Values<N>> {
    Operator::make_bin(name, infix(binding, apply))
}

impl Number for i128 {
    fn from_count(count: usize) -> Self {
        count as Self
    }

    fn from_literal(text: &str) -> Result<Self, String> {
        let parsed = text.strip_prefix("0x").map_or(text.parse(), |x| Self::from_str_radix(x, 16));
        parsed
            .map_err(|_| format!("{text} is no integer of up to 128 bits; -d f32 takes fractions"))
    }

    fn operators<'a>() -> Vec<Operator<'a, Values<Self>>> {
        use Binding::*;
        fn divisor(values: Values<i128>) -> Values<i128> {
            values.require(|value| value != 0, "it divides by zero")
        }
        fn exponent(values: Values<i128>) -> Values<i128> {
            let why = "it has an exponent or a shift that is negative or over 32 bits";
            values.require(|value| u32::try_from(value).is_ok(), why)
        }
        let minus = infix(Sum, |a, b| a.zip(b, Self::wrapping_sub));
        vec![
            Operator::make_bin_unary("+", infix(Sum, |a, b| a.zip(b, Self::wrapping_add)), |a| a),
            Operator::make_bin_unary("-", minus, |a| a.map(Self::wrapping_neg)),
            binary("*", Product, |a, b| a.zip(b, Self::wrapping_mul)),
            binary("/", Product, |a, b| a.zip(divisor(b), Self::wrapping_div)),
            binary("%", Product, |a, b| a.zip(divisor(b), Self::wrapping_rem)),
            binary("^", Power, |a, b| a.zip(exponent(b), |a: Self, b| a.wrapping_pow(b as u32))),
            binary("<<", Shift, |a, b| a.zip(exponent(b), |a: Self, b| a.unbounded_shl(b as u32))),
            binary(">>", Shift, |a, b| a.zip(exponent(b), |a: Self, b| a.unbounded_shr(b as u32))),
            binary("&", And, |a, b| a.zip(b, |a, b| a & b)),
            binary("|", Or, |a, b| a.zip(b, |a, b| a | b)),
            Operator::make_unary("xor", |pair| pair.combine(|a, b| a ^ b)),
            Operator::make_unary("min", |pair| pair.combine(Self::min)),
            Operator::make_unary("max", |pair| pair.combine(Self::max)),
            Operator::make_unary("~", |a| a.map(|a| !a)),
            Operator::make_unary("abs", |a| a.map(Self::wrapping_abs)),
        ]
    }
}

impl Number for f64 {
    fn from_count(count: usize) -> Self {
        count as Self
    }

    fn from_literal(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("{text} is no decimal number"))
    }

    fn operators<'a>() -> Vec<Operator<'a, Values<Self>>> {
        use Binding::*;
        let minus = infix(Sum, |a, b| a.zip(b, |a, b| a - b));
        vec![
            Operator::make_bin_unary("+", infix(Sum, |a, b| a.zip(b, |a, b| a + b)), |a| a),
            Operator::make_bin_unary("-", minus, |a| a.map(|a| -a)),
            binary("*", Product, |a, b| a.zip(b, |a, b| a * b)),
            binary("/", Product, |a, b| a.zip(b, |a, b| a / b)),
            binary("%", Product, |a, b| a.zip(b, |a, b| a % b)),
            binary("^", Power, |a, b| a.zip(b, Self::powf)),
            Operator::make_unary("min", |pair| pair.combine(Self::min)),
            Operator::make_unary("max", |pair| pair.combine(Self::max)),
            Operator::make_unary("abs", |a| a.map(Self::abs)),
            Operator::make_unary("sqrt", |a| a.map(Self::sqrt)),
            Operator::make_constant("inf", Values::Same(Self::INFINITY)),
            Operator::make_constant("nan", Values::Same(Self::NAN)),
        ]
    }
}

#[derive(Clone, Debug)]
struct Operators;

impl<N: Number> MakeOperators<Values<N>> for Operators {
    fn make<'a>() -> Vec<Operator<'a, Values<N>>> {
        let mut operators = N::operators();
        operators.push(binary(COMMA, Binding::Comma, |a, b| Values::Pair(Box::new((a, b)))));
        operators
    }
}

exmex::literal_matcher_from_pattern!(Literals, r"^(0x[0-9a-f]+|[0-9.]+(e[-+]?[0-9]+)?)");

/// The values of the variables other than `i`.
#[derive(Clone, Copy)]
pub struct Scope {
    pub rank: usize,
    pub ranks: usize,
    pub len: usize,
    pub bytes: usize,
}

pub struct Expression<N: Number> {
    /// The argument and its text, for messages.
    label: String,
    parsed: FlatEx<Values<N>, Operators, Literals>,
}

impl<N: Number> Expression<N> {
    pub fn parse(argument: &str, text: &str) -> Result<Self> {
        let label = format!("{argument} {text:?}");
        let plain = text.to_lowercase().replace(char::is_whitespace, " ");
        let plain = plain.replace("**", "^").replace(',', COMMA);
        let parsed = FlatEx::parse_wo_compile(&plain)
            .map_err(|why| anyhow!("{} (`ibcomm check --help` lists the operators)", why.msg()))
            .with_context(|| format!("cannot read {label}"))?;
        if let Some(name) = parsed.var_names().iter().find(|name| !VARIABLES.contains(&&name[..])) {
            bail!("cannot read {label}: {name} is none of the variables {}", VARIABLES.join(", "));
        }
        Ok(Self { label, parsed })
    }

    pub fn evaluate(&self, scope: Scope, indices: Range<usize>) -> Result<Vec<N>> {
        let value = |name: &String| match name.as_str() {
            "p" => Values::Same(N::from_count(scope.rank)),
            "np" => Values::Same(N::from_count(scope.ranks)),
            "n" => Values::Same(N::from_count(scope.len)),
            "nb" => Values::Same(N::from_count(scope.bytes)),
            _ => Values::Each(indices.clone().map(N::from_count).collect()),
        };
        match self.parsed.eval_vec(self.parsed.var_names().iter().map(value).collect())? {
            Values::Same(value) => Ok(vec![value; indices.len()]),
            Values::Each(values) => Ok(values),
            Values::Pair(_) => bail!("cannot evaluate {}: {WRONG_ARGUMENTS}", self.label),
            Values::Undefined(why) => bail!("cannot evaluate {}: {why}", self.label),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value at `i` = 7, on rank 2 of 4.
    fn value<N: Number>(text: &str) -> Result<N> {
        let scope = Scope { rank: 2, ranks: 4, len: 10, bytes: 40 };
        Ok(Expression::<N>::parse("INIT", text)?.evaluate(scope, 6..8)?[1])
    }

    #[test]
    fn integers_follow_the_usual_rules() {
        for (text, expected) in [
            ("i*np*np+np*(np-1)/2", 118),
            ("i/2*3", 9),
            ("i-1+2", 8),
            ("i-i*i+i", -35),
            ("100/i/2", 7),
            ("-i", -7),
            ("-(i-p-1)*-2", 8),
            ("-i/2", -3),
            (" N +\tNB\r\n", 50),
            ("2*3^p", 18),
            ("2**np", 16),
            ("1<<p+1|1", 9),
            ("~i&0xFF", 248),
            ("xor(i,p)+max(i,n)*min(p,1)+abs(0-p)", 17),
            ("18446744073709551615-i", 18_446_744_073_709_551_608),
            ("-min(n, max(p+1, min(i,1)))*max(max(1,p),0)", -6),
            ("1<<200", 0),
        ] {
            assert_eq!(value::<i128>(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn floats_keep_their_fractions() {
        for (text, expected) in [("i/2", 3.5), ("1e3+.5*p", 1001.0), ("-sqrt(np)%1.5", -0.5)] {
            assert_eq!(value::<f64>(text).unwrap(), expected, "{text}");
        }
        assert_eq!(value::<f64>("-inf").unwrap(), f64::NEG_INFINITY);
    }

    #[test]
    fn a_bad_expression_is_an_error_that_quotes_it() {
        let bad = ["", " ", "i+", "(i", "i)", "()", "i p", "2i", "x", "1.5", "é", "{", "-", "i,p"];
        for text in
            bad.into_iter().chain(["1/(i-7)", "i%0", "2^-1", "max(i)", "max(i,p,n)", "*i", "i$"])
        {
            let message = format!("{:#}", value::<i128>(text).unwrap_err());
            assert!(message.contains(&format!("INIT {text:?}")), "{message}");
        }
    }
}
