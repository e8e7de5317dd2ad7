//! The phrases of the text form: names, sizes, types and attribute values.

use std::borrow::Cow;
use std::cell::RefCell;
use std::rc::Rc;

use indexmap::IndexMap;

use super::lexer::{Token, token_at};
use crate::error::{Error, Result, error};
use crate::ir::{Attr, AttrValue, Builder, Type};
use crate::shape::{Dim, Guard};
use crate::tensor::{DType, Scalar};

/// The deepest nesting of brackets.
const MAX_DEPTH: usize = 128;

/// A reader with one token of lookahead.
#[derive(Clone)]
pub struct Cursor<'t, 'g> {
    text: &'t str,
    pub token: Token<'t>,
    /// Where the token starts.
    pub offset: usize,
    end: usize,
    /// Where the token before it ended.
    previous_end: usize,
    depth: usize,
    builder: &'g Builder,
    /// What each name of a size that is in scope stands for. The builder may have named or folded a computed one.
    pub sizes: Rc<RefCell<IndexMap<String, Dim>>>,
}

impl<'t, 'g> Cursor<'t, 'g> {
    pub fn new(text: &'t str, builder: &'g Builder) -> Result<Self> {
        Self::at(text, 0, builder)
    }

    pub fn at(text: &'t str, start: usize, builder: &'g Builder) -> Result<Self> {
        let (token, offset, end) = token_at(text, start)?;
        Ok(Self { text, token, offset, end, previous_end: start, depth: 0, builder, sizes: Rc::default() })
    }

    pub fn advance(&mut self) -> Result<Token<'t>> {
        let next;
        self.previous_end = self.end;
        (next, self.offset, self.end) = token_at(self.text, self.end)?;
        Ok(std::mem::replace(&mut self.token, next))
    }

    /// The white space and the comments before the token.
    pub fn gap(&self) -> &'t str {
        &self.text[self.previous_end..self.offset]
    }

    pub fn locate(&self, offset: usize, error: Error) -> Error {
        error.at_offset(self.text, offset)
    }

    pub fn unexpected(&self, wanted: &str) -> Error {
        self.locate(self.offset, error!("expected {wanted}, found {}", self.token))
    }

    /// Whether the token is this mark or bare word.
    pub fn is_at(&self, text: &str) -> bool {
        matches!(self.token, Token::Mark(found) | Token::Word(found) if found == text)
    }

    /// Whether the token after this one is that mark.
    pub fn is_before(&self, mark: &str) -> bool {
        token_at(self.text, self.end).is_ok_and(|(next, ..)| next == Token::Mark(mark))
    }

    pub fn eat(&mut self, text: &str) -> Result<bool> {
        self.is_at(text).then(|| self.advance()).transpose().map(|eaten| eaten.is_some())
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text)? { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    pub fn name(&mut self) -> Result<Cow<'t, str>> {
        let name = match &self.token {
            Token::Word(word) => Cow::Borrowed(*word),
            Token::Quoted(name) => name.clone(),
            _ => return Err(self.unexpected("a name")),
        };
        self.advance().map(|_| name)
    }

    /// Items with commas between them, and perhaps after, up to a closing mark.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close)? {
            items.push(self.nested(&mut item)?);
            if !self.eat(",")? && !self.is_at(close) {
                return Err(self.unexpected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Moves past a pair of braces, and gives the cursor at the first.
    pub fn skip_block(&mut self) -> Result<Self> {
        let start = self.clone();
        self.expect("{")?;
        let mut open = 1;
        while open > 0 {
            match self.advance()? {
                Token::Mark("{") => open += 1,
                Token::Mark("}") => open -= 1,
                Token::End => return Err(self.unexpected("`}`")),
                _ => {}
            }
        }
        Ok(start)
    }

    /// Moves past a pair of braces, and gives the text between them.
    pub fn braced_text(&mut self) -> Result<&'t str> {
        let start = self.skip_block()?.end;
        Ok(&self.text[start..self.previous_end - 1])
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(self.locate(self.offset, error!("the nesting is over the limit of {MAX_DEPTH}")));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// `f32[n, 3]`
    pub fn ty(&mut self) -> Result<Type> {
        let dtype = if let Token::Word(word) = self.token { DType::from_name(word) } else { None };
        let dtype = dtype.ok_or_else(|| self.unexpected("a type, such as f32[n, 3]"))?;
        self.advance()?;
        self.expect("[")?;
        Ok(Type::new(dtype, self.list("]", Self::size)?))
    }

    /// `a == b`, `a <= b` or `a in [1, b]`
    pub fn guard(&mut self) -> Result<Guard> {
        let left = self.size()?;
        if self.eat("==")? {
            return Ok(Guard::Equal(left, self.size()?));
        }
        if self.eat("<=")? {
            return Ok(Guard::AtMost(left, self.size()?));
        }
        let malformed = self.unexpected("`==`, `<=` or `in [1, size]`");
        match (self.eat("in")? && self.eat("[")?).then(|| self.list("]", Self::size)).transpose()?.as_deref() {
            Some(&[Dim::ONE, right]) => Ok(Guard::Stretches(left, right)),
            _ => Err(malformed),
        }
    }

    /// A number, `true` or `false`, if one is next.
    pub fn literal(&mut self) -> Result<Option<Attr>> {
        let start = self.clone();
        let negative = self.eat("-")?;
        let number = match (self.advance()?, negative) {
            (Token::Word(word @ ("true" | "false")), false) => return Ok(Some(Attr::Bool(word == "true"))),
            (Token::Word("inf"), _) => Scalar::Float(f64::INFINITY),
            (Token::Word("nan"), _) => Scalar::Float(f64::NAN),
            (Token::Number(number), _) => number,
            _ => {
                *self = start;
                return Ok(None);
            }
        };
        Ok(Some(Attr::Number(match number {
            Scalar::Int(value) if negative => Scalar::Int(-value),
            Scalar::Float(value) if negative => Scalar::Float(-value),
            _ => number,
        })))
    }

    pub fn attr(&mut self) -> Result<Attr> {
        if self.eat("[")? {
            return self.list("]", Self::attr).map(Attr::List);
        }
        if self.eat("none")? {
            return Ok(Attr::None);
        }
        let start = self.clone();
        let plain = match self.literal()? {
            None if matches!(self.token, Token::Word(_) | Token::Quoted(_)) => Some(Attr::Text(self.name()?.into())),
            literal => literal,
        };
        match plain {
            Some(attr) if !["+", "-", "*", "/", "%", "(", "["].iter().any(|mark| self.is_at(mark)) => Ok(attr),
            _ => {
                *self = start;
                Ok(self.size()?.to_attr())
            }
        }
    }

    /// An attribute with each bare name of a computed size as that size, where the name alone would not give it.
    pub fn resolved(&self, attr: Attr) -> Attr {
        match attr {
            Attr::List(items) => Attr::List(items.into_iter().map(|item| self.resolved(item)).collect()),
            Attr::Text(name) => match self.sizes.borrow().get(&name) {
                Some(&size) if size != Dim::named(&name) => size.to_attr(),
                _ => Attr::Text(name),
            },
            attr => attr,
        }
    }

    fn size(&mut self) -> Result<Dim> {
        let mut sum = self.product()?;
        loop {
            sum = match self.token {
                Token::Mark("+") => sum + self.advance().and_then(|_| self.product())?,
                Token::Mark("-") => sum - self.advance().and_then(|_| self.product())?,
                _ => return Ok(sum),
            };
        }
    }

    fn product(&mut self) -> Result<Dim> {
        let mut product = self.factor()?;
        while let Token::Mark(mark @ ("*" | "/" | "%")) = self.token {
            let offset = self.advance().map(|_| self.offset)?;
            product = match (mark, self.factor()?) {
                ("*", factor) => product * factor,
                (_, Dim::ZERO) => return Err(self.locate(offset, error!("a size is divided by 0"))),
                ("/", divisor) => product / divisor,
                (_, divisor) => product % divisor,
            };
        }
        Ok(product)
    }

    fn factor(&mut self) -> Result<Dim> {
        match self.token {
            Token::Mark("-") => self.advance().and_then(|_| self.nested(Self::factor)).map(|size| -size),
            Token::Mark("(") => {
                let size = self.advance().and_then(|_| self.nested(Self::size))?;
                self.expect(")").map(|()| size)
            }
            Token::Number(Scalar::Int(size)) if size <= i64::MAX.into() => self.advance().map(|_| (size as i64).into()),
            Token::Word(_) | Token::Quoted(_) => self.named_size(),
            _ => Err(self.unexpected("a size")),
        }
    }

    /// `n`, `shape[0]` or `min(a, b)`
    fn named_size(&mut self) -> Result<Dim> {
        let offset = self.offset;
        let name = self.name()?;
        if self.eat("[")? {
            let Token::Number(Scalar::Int(index)) = self.token else { return Err(self.unexpected("an index")) };
            self.advance().and_then(|_| self.expect("]"))?;
            return Ok(self.builder.element(&name, index as usize));
        }
        if !self.eat("(")? {
            return Ok(self.sizes.borrow().get(&*name).copied().unwrap_or_else(|| Dim::named(name)));
        }
        let combine: fn(Dim, Dim) -> Dim = match &*name {
            "min" => Dim::minimum,
            "max" => Dim::maximum,
            "broadcast" => Dim::broadcast,
            _ => return Err(self.locate(offset, error!("the functions of sizes are min, max and broadcast"))),
        };
        let combined = self.list(")", Self::size)?.into_iter().reduce(combine);
        combined.ok_or_else(|| self.locate(offset, error!("{name} needs a size")))
    }
}
