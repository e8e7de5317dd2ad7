//! Sizes that PyTorch writes as Python: SymPy's `Add(Symbol('s0'), Integer(1))`, and guards such as `L['x'].size()[0] % 2 == 0`.
//!
//! A truth value is the size 0 or 1.

use itertools::Itertools;

use crate::shape::Dim;

const MAX_DEPTH: usize = 64;
const MAX_EXPONENT: i64 = 8;

/// The operators from the loosest, and within a level the longer spelling first.
const LEVELS: [&[&str]; 6] =
    [&["or "], &["and "], &["==", "!=", "<=", ">=", "<", ">"], &["+", "-"], &["//", "/", "%", "*"], &["**"]];

/// `not` takes a comparison.
const NEGATED_LEVEL: usize = 2;

/// What a formula reads.
pub enum Leaf<'a> {
    Symbol(&'a str),
    /// An axis of an input.
    Axis(&'a str, usize),
    /// An input that is an integer.
    Input(&'a str),
}

/// `None` if it is no integer formula, or if a leaf has no value.
pub fn evaluate(text: &str, leaf: &dyn Fn(Leaf) -> Option<Dim>) -> Option<Dim> {
    let mut parser = Parser { rest: text, leaf, depth: 0 };
    parser.operation(0)?.whole().filter(|value| parser.rest.trim().is_empty() && !value.overflowed())
}

/// The names of the symbols in a formula, each as often as it occurs.
pub fn symbols(text: &str) -> impl Iterator<Item = &str> {
    text.split("Symbol('").skip(1).filter_map(|rest| rest.split('\'').next())
}

/// One of Python's operators on two integers.
pub fn operate(operator: &str, a: Dim, b: Dim) -> Option<Dim> {
    let differ = || a.less_than(b) + b.less_than(a);
    Some(match operator {
        "+" => a + b,
        "-" => a - b,
        "*" | "and " => a * b,
        "//" if b != 0 => a / b,
        "%" if b != 0 => a % b,
        "**" => (0..b.known().filter(|exponent| (0..=MAX_EXPONENT).contains(exponent))?).map(|_| a).product(),
        "max" | "or " => a.maximum(b),
        "min" => a.minimum(b),
        "==" => Dim::ONE - differ(),
        "!=" => differ(),
        "<" => a.less_than(b),
        ">" => b.less_than(a),
        "<=" => a.less_than(b + 1),
        ">=" => b.less_than(a + 1),
        _ => return None,
    })
}

/// A numerator and a positive denominator. A guard's floats are quotients of sizes, which it rounds or compares.
#[derive(Clone, Copy)]
struct Ratio(Dim, Dim);

impl From<Dim> for Ratio {
    fn from(whole: Dim) -> Self {
        Self(whole, Dim::ONE)
    }
}

impl Ratio {
    fn parse(number: &str) -> Option<Self> {
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let digits: i64 = format!("{whole}{decimals}").parse().ok()?;
        Some(Self(digits.into(), 10i64.checked_pow(decimals.len() as u32)?.into()))
    }

    fn whole(self) -> Option<Dim> {
        (self.1 == 1).then_some(self.0)
    }

    fn operate(self, operator: &str, other: Self) -> Option<Self> {
        let [a, b, below] = [self.0 * other.1, other.0 * self.1, self.1 * other.1];
        Some(match operator {
            "/" if b != 0 && Dim::ZERO.surely_at_most(b) => Self(a, b),
            "*" => Self(self.0 * other.0, below),
            "+" | "-" | "%" | "max" | "min" => Self(operate(operator, a, b)?, below),
            "**" => operate(operator, self.whole()?, other.whole()?)?.into(),
            _ => operate(operator, a, b)?.into(),
        })
    }
}

struct Parser<'a> {
    rest: &'a str,
    leaf: &'a dyn Fn(Leaf) -> Option<Dim>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn take(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, after) = self.rest.split_once(end)?;
        self.rest = after;
        Some(before)
    }

    fn operation(&mut self, level: usize) -> Option<Ratio> {
        let Some(operators) = LEVELS.get(level) else { return self.nested() };
        let mut value = self.operation(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.take(operator).is_some()) {
            value = value.operate(operator, self.operation(level + 1)?)?;
        }
        Some(value)
    }

    fn nested(&mut self) -> Option<Ratio> {
        self.depth += 1;
        let value = (self.depth < MAX_DEPTH).then(|| self.operand())?;
        self.depth -= 1;
        value
    }

    fn operand(&mut self) -> Option<Ratio> {
        if self.take("-").is_some() {
            return Ratio::from(Dim::ZERO).operate("-", self.operation(LEVELS.len() - 1)?);
        }
        let rest = self.rest.trim_start();
        let ends_word = |c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.');
        let (word, rest) = rest.split_at(rest.find(ends_word).unwrap_or(rest.len()));
        self.rest = rest;
        match word {
            _ if word.starts_with(|c: char| c.is_ascii_digit()) => Ratio::parse(word),
            "not" => Ratio::from(Dim::ONE).operate("-", self.operation(NEGATED_LEVEL)?),
            "L" => self.input().map(Ratio::from),
            "Symbol" => {
                self.take("('")?;
                let name = self.until("'")?;
                self.until(")")?;
                (self.leaf)(Leaf::Symbol(name)).map(Ratio::from)
            }
            _ => self.call(word.rsplit(['.', '_']).next()?),
        }
    }

    /// A bracket is a call of nothing.
    fn call(&mut self, function: &str) -> Option<Ratio> {
        let operator = match function {
            "" | "Integer" | "float" | "floor" | "ceil" | "trunc" | "Add" => "+",
            "Mul" => "*",
            "FloorDiv" | "CleanDiv" => "//",
            "Mod" | "PythonMod" => "%",
            "Pow" | "PowByNatural" => "**",
            "Max" | "max" => "max",
            "Min" | "min" => "min",
            _ => return None,
        };
        self.take("(")?;
        let mut value = self.operation(0)?;
        while self.take(",").is_some() {
            value = value.operate(operator, self.operation(0)?)?;
        }
        self.take(")")?;
        let Ratio(above, below) = value;
        Some(match function {
            "floor" => (above / below).into(),
            "ceil" => above.div_ceil(below).into(),
            "trunc" => above.less_than(0).choose(above.div_ceil(below), above / below).into(),
            _ => value,
        })
    }

    /// `['batch']['ids'].size()[1]` is axis 1 of the input `batch_ids`.
    fn input(&mut self) -> Option<Dim> {
        let path = std::iter::from_fn(|| self.take("[").and_then(|()| self.until("]")));
        let name = path.map(|key| key.trim_matches('\'').to_lowercase()).join("_");
        if self.take(".size()[").is_none() {
            return (self.leaf)(Leaf::Input(&name));
        }
        let axis = self.until("]")?.parse().ok()?;
        (self.leaf)(Leaf::Axis(&name, axis))
    }
}
