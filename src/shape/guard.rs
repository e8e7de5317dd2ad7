//! Conditions on sizes that are checked when the graph runs.

use std::fmt;

use super::Dim;

/// What must hold between two sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    /// They are equal.
    Equal(Dim, Dim),
    /// The first is at most the second.
    AtMost(Dim, Dim),
    /// The first is 1, or equals the second.
    Stretches(Dim, Dim),
}

impl Guard {
    /// It marks a branch whose sizes cannot fit, and so fails a run that takes that branch.
    pub(crate) const NEVER: Self = Self::Equal(Dim::ZERO, Dim::ONE);

    /// Yes, no, or unknown until the graph runs.
    pub fn holds(self) -> Option<bool> {
        match self {
            Self::Equal(a, b) => a.equals(b),
            Self::AtMost(a, b) if a.surely_at_most(b) => Some(true),
            Self::AtMost(a, b) => (b + 1).surely_at_most(a).then_some(false),
            Self::Stretches(a, b) if a == 1 || a == b && !a.overflowed() => Some(true),
            Self::Stretches(a, b) => a.equals(b).and(a.equals(1)),
        }
    }

    /// The same condition on other sizes.
    pub fn map(self, f: impl Fn(Dim) -> Dim) -> Self {
        match self {
            Self::Equal(a, b) => Self::Equal(f(a), f(b)),
            Self::AtMost(a, b) => Self::AtMost(f(a), f(b)),
            Self::Stretches(a, b) => Self::Stretches(f(a), f(b)),
        }
    }

    /// The two sizes.
    pub fn sides(self) -> [Dim; 2] {
        let (Self::Equal(a, b) | Self::AtMost(a, b) | Self::Stretches(a, b)) = self;
        [a, b]
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Equal(a, b) => write!(f, "{a} == {b}"),
            Self::AtMost(a, b) => write!(f, "{a} <= {b}"),
            Self::Stretches(a, b) => write!(f, "{a} in [1, {b}]"),
        }
    }
}
