//! The words of the text form. Line ends are white space, and a comment runs from `#` or `//` to the end of its line.

use std::borrow::Cow;
use std::fmt;

use winnow::Parser;
use winnow::ascii::{digit0, digit1};
use winnow::combinator::{alt, opt, preceded, repeat};
use winnow::error::EmptyError;
use winnow::token::{any, none_of, one_of, take_till, take_while};

use crate::error::{Result, error};
use crate::shape::Name;
use crate::tensor::Scalar;

type Lexed<T> = Result<T, EmptyError>;

#[derive(Clone, Debug, PartialEq)]
pub enum Token<'t> {
    Word(&'t str),
    Quoted(Cow<'t, str>),
    Number(Scalar),
    Mark(&'t str),
    End,
}

/// The token at or after a byte of the text, with its start and its end.
pub fn token_at(text: &str, offset: usize) -> Result<(Token<'_>, usize, usize)> {
    let mut rest = &text[offset..];
    while blank(&mut rest).is_ok() {}
    let start = text.len() - rest.len();
    let first = rest.chars().next();
    let token = match first {
        None => Ok(Token::End),
        Some('"') => quoted(&mut rest).map_err(|_| error!("a quoted name must end on its line, with JSON's escapes")),
        Some('0'..='9') => number(&mut rest).map_err(|_| error!("this number is out of range")),
        Some(c) if Name::may_start_with(c) => word(&mut rest).map_err(|_| error!("expected a name")),
        Some(c) => {
            mark(&mut rest).map_err(|_| error!("{c:?} has no meaning here").help("put such a name in \"quotes\""))
        }
    };
    Ok((token.map_err(|error| error.at_offset(text, start))?, start, text.len() - rest.len()))
}

fn blank(input: &mut &str) -> Lexed<()> {
    let space = take_while(1.., |c: char| c.is_whitespace() || c == '\u{feff}');
    alt((space, preceded(alt(("#", "//")), take_till(0.., ['\n', '\r'])))).void().parse_next(input)
}

fn word<'t>(input: &mut &'t str) -> Lexed<Token<'t>> {
    take_while(1.., Name::may_contain).map(Token::Word).parse_next(input)
}

fn quoted<'t>(input: &mut &'t str) -> Lexed<Token<'t>> {
    let body = repeat::<_, _, (), _, _>(0.., alt((preceded('\\', any), none_of(['"', '\n']))));
    ('"', body, '"').take().verify_map(|json| serde_json::from_str(json).ok()).map(Token::Quoted).parse_next(input)
}

fn number<'t>(input: &mut &'t str) -> Lexed<Token<'t>> {
    // In `0..3`, the dots are a mark.
    let fraction = ('.', winnow::combinator::not('.'), digit0);
    let digits = (digit1, opt(fraction), opt((one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1))).take();
    let value = |text: &str| match text.bytes().all(|byte| byte.is_ascii_digit()) {
        true => text.parse::<u64>().ok().map(Scalar::from),
        false => text.parse().ok().map(Scalar::Float),
    };
    digits.verify_map(value).map(Token::Number).parse_next(input)
}

fn mark<'t>(input: &mut &'t str) -> Lexed<Token<'t>> {
    let single = one_of(|c| "()[]{},:;=+-*/%".contains(c)).take();
    alt(("...", "..", "==", "<=", single)).map(Token::Mark).parse_next(input)
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Word(text) | Self::Mark(text) => write!(f, "`{text}`"),
            Self::Quoted(name) => write!(f, "{name:?}"),
            Self::Number(_) => f.write_str("a number"),
            Self::End => f.write_str("the end of the text"),
        }
    }
}
