//! The comments that say which node of the user's model the statements below them came from.
//!
//! A heading holds until the next one, or until a blank line. A statement under none is its own source.

use std::fmt;

use super::lexer::Token;
use super::syntax::Cursor;
use crate::error::Result;
use crate::ir::{Builder, Source};
use crate::shape::Name;

#[derive(Clone, PartialEq)]
pub struct Heading {
    pub source: Source,
    pub backward: bool,
}

impl Heading {
    /// What the white space and comments before a statement say: a new heading, `Some(None)` for none, or no change.
    pub fn in_gap(gap: &str, builder: &Builder) -> Option<Option<Self>> {
        // The first line ends the statement before, and the last starts the next.
        let lines: Vec<_> = gap.split('\n').map(str::trim).collect();
        lines.get(1..lines.len() - 1)?.iter().rev().find_map(|line| match line.strip_prefix('#') {
            Some(comment) => Self::parse(comment, builder).ok()?.map(Some),
            None => line.is_empty().then_some(None),
        })
    }

    fn parse(comment: &str, builder: &Builder) -> Result<Option<Self>> {
        let Some((backward, rest)) = [(false, " from "), (true, " gradient of ")]
            .into_iter()
            .find_map(|(backward, words)| Some((backward, comment.strip_prefix(words)?)))
        else {
            return Ok(None);
        };
        let mut cursor = Cursor::new(rest, builder)?;
        let name = cursor.name()?.into();
        cursor.expect("(")?;
        let op = cursor.name()?.into();
        cursor.expect(")")?;
        Ok((cursor.token == Token::End).then_some(Self { source: Source { name, op }, backward }))
    }
}

impl fmt::Display for Heading {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words = if self.backward { "gradient of" } else { "from" };
        write!(f, "# {words} {} ({})", Name(&self.source.name), Name(&self.source.op))
    }
}
