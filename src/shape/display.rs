//! How sizes and names are spelt. The text form reads this spelling back.

use std::fmt::{self, Debug, Display, Formatter};

use itertools::Itertools;

use super::{Atom, Dim, Symbol, Term};

/// Words that the text form reads as values.
const RESERVED: [&str; 9] = ["true", "false", "inf", "nan", "none", "return", "require", "fn", "_"];

/// A name from a model: bare where it is a plain word, else quoted as in JSON.
pub struct Name<'a>(pub &'a str);

impl Name<'_> {
    pub fn may_start_with(c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    pub fn may_contain(c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '.'
    }
}

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let word = self.0.starts_with(Self::may_start_with) && self.0.chars().all(Self::may_contain);
        match word && !RESERVED.contains(&self.0) {
            true => f.write_str(self.0),
            false => write!(f, "{}", serde_json::Value::from(self.0)),
        }
    }
}

impl Display for Dim {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let Self::Known(value) = self {
            return write!(f, "{value}");
        }
        if let Some(atom) = self.atom() {
            return Display::fmt(atom, f);
        }
        // Sums read best with what is added first, and the constant last.
        let terms = self.terms().into_iter().sorted_by_key(|term| (term.coefficient < 0, term.factors.is_empty()));
        for (position, Term { factors, coefficient }) in terms.enumerate() {
            f.write_str(match (position, coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = coefficient.unsigned_abs();
            let alone = factors.len() == 1 && magnitude == 1 && (position > 0 || coefficient > 0);
            let number = (magnitude != 1 || factors.is_empty()).then(|| magnitude.to_string());
            let atoms = factors.iter().map(|atom| match **atom {
                Atom::Div(..) | Atom::Mod(..) if !alone => format!("({atom})"),
                _ => atom.to_string(),
            });
            write!(f, "{}", number.into_iter().chain(atoms).format(" * "))?;
        }
        Ok(())
    }
}

impl Display for Atom {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let operand = |dim: &Dim| match (dim, dim.atom()) {
            (_, Some(Atom::Div(..) | Atom::Mod(..))) | (Dim::Symbolic(_), None) => format!("({dim})"),
            _ => dim.to_string(),
        };
        match self {
            Self::Symbol(symbol) => Display::fmt(symbol, f),
            Self::Div(a, b) => write!(f, "{} / {}", operand(a), operand(b)),
            Self::Mod(a, b) => write!(f, "{} % {}", operand(a), operand(b)),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
            Self::Broadcast(dims) => write!(f, "broadcast({})", dims.iter().format(", ")),
            Self::Overflow => f.write_str("<overflow>"),
        }
    }
}

impl Display for Symbol {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Size(name) | Self::Signed(name) => Name(name).fmt(f),
            Self::Element(input, index) => write!(f, "{}[{index}]", Name(input)),
        }
    }
}

impl Debug for Dim {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Debug for Symbol {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}
