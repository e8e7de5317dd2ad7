//! The statements of the text form, built into a graph as they are read.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::heading::Heading;
use super::lexer::Token;
use super::syntax::Cursor;
use super::{VERSION, weights};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{
    Attr, AttrValue, Builder, Composite, Expr, Graph, Origin, PRIMITIVES, Prim, Source, Type, Values, select,
};
use crate::shape::{Dim, Guard};
use crate::tensor::{DType, Scalar, Tensor, Tensors};
use crate::{decomp, values};

/// Gives the bytes of the file of weights that a text names.
type OpenWeights<'a> = &'a dyn Fn(&str) -> Result<Bytes>;

/// What a text holds.
pub struct Parsed {
    pub graph: Graph,
    /// The TOML of the target that it was lowered to, which is empty if there was none.
    pub target: String,
}

/// The graph of a text that holds all of its numbers.
pub fn parse(text: &str) -> Result<Graph> {
    parse_alone(text).map(|parsed| parsed.graph)
}

/// Parses a text that holds all of its numbers.
pub fn parse_alone(text: &str) -> Result<Parsed> {
    parse_with(text, &|name| Err(error!("its weights are in {name:?}").help("load the program from its file")))
}

pub fn parse_with(text: &str, open_weights: OpenWeights) -> Result<Parsed> {
    let builder = Builder::new();
    let mut reader = Reader::new(text, &builder)?;
    reader.header(open_weights)?;
    let target = reader.target()?.to_owned();
    reader.metadata()?;
    let outputs = reader.function()?;
    let graph = builder.finish(outputs)?;
    graph.verify_names().map(|()| Parsed { graph, target })
}

/// One of a composite's sample calls, as a program.
pub struct Sample {
    pub graph: Graph,
    /// The values to draw an input from, where the sample says.
    pub ranges: IndexMap<String, Range<f64>>,
}

/// Reads `f32[n, 3], _, i64[n] in 0..3; axis=1`.
pub fn sample(op: &dyn Composite, text: &str) -> Result<Sample> {
    let builder = Builder::new();
    let (types, attributes) = text.split_once(';').unwrap_or((text, ""));
    let (types, attributes) = (format!("{types})"), format!("{attributes})"));
    let mut ranges = IndexMap::new();
    let mut names = op.operands().iter().map(Some).chain(std::iter::repeat(None)).enumerate();
    let operands = Cursor::new(&types, &builder)?.list(")", |cursor| {
        let name = match names.next() {
            Some((_, Some(name))) => name.trim_end_matches(['?', '.']).to_owned(),
            unnamed => format!("x{}", unnamed.map_or(0, |(position, _)| position)),
        };
        let input = (!cursor.eat("_")?).then(|| cursor.ty()).transpose()?.map(|ty| builder.input(&name, ty));
        if cursor.eat("in")? {
            let low = f64::from_attr(&cursor.attr()?)?;
            cursor.expect("..")?;
            ranges.insert(name, low..f64::from_attr(&cursor.attr()?)?);
        }
        Ok(input)
    })?;
    let mut reader = Reader::new(&attributes, &builder)?;
    builder.begin("out", op.name());
    let arguments = reader.arguments()?;
    let results = builder.call_shared(reader.configure(op, arguments.attributes)?, &operands)?;
    let name = |position| if position == 0 { "out".into() } else { format!("out{position}") };
    Ok(Sample {
        graph: builder.finish(results.into_iter().enumerate().map(|(at, result)| (name(at), result)))?,
        ranges,
    })
}

pub(super) struct Reader<'t, 'g> {
    pub cursor: Cursor<'t, 'g>,
    /// The cursor at the start of the text.
    start: Cursor<'t, 'g>,
    pub builder: &'g Builder,
    pub scope: Scope<'t, 'g>,
    /// How many regions are open.
    pub depth: usize,
    stored: Tensors,
    last_stream: Option<i128>,
    /// The source of the statements, while a heading names it.
    heading: Option<Origin>,
    /// While a function of a file of rules is read into another graph, its name and its attributes.
    inlined: Option<(&'t str, &'t [(&'static str, Attr)])>,
    /// The sources that headings have named.
    sources: FxHashMap<Source, Origin>,
}

pub(super) type Scope<'t, 'g> = IndexMap<Cow<'t, str>, Expr<'g>, FxBuildHasher>;

#[derive(Clone, Copy)]
pub(super) enum Argument<'g> {
    Absent,
    Literal(Scalar),
    Value(Expr<'g>),
}

#[derive(Default)]
pub(super) struct Arguments<'t, 'g> {
    pub operands: Vec<Argument<'g>>,
    pub attributes: Vec<(&'t str, Attr)>,
}

impl<'t, 'g> Reader<'t, 'g> {
    fn new(text: &'t str, builder: &'g Builder) -> Result<Self> {
        let cursor = Cursor::new(text, builder)?;
        Ok(Self {
            start: cursor.clone(),
            cursor,
            builder,
            scope: Scope::default(),
            depth: 0,
            stored: Tensors::new(),
            last_stream: None,
            heading: None,
            inlined: None,
            sources: FxHashMap::default(),
        })
    }

    /// A reader at the body of a function, whose statements all come from the builder's present source.
    pub fn inlining(
        text: &'t str,
        body: usize,
        builder: &'g Builder,
        name: &'t str,
        attributes: &'t [(&'static str, Attr)],
    ) -> Result<Self> {
        let cursor = Cursor::at(text, body, builder)?;
        let sizes = attributes
            .iter()
            .filter_map(|(name, attr)| Some((name.to_string(), Dim::Known(i64::from_attr(attr).ok()?))));
        cursor.sizes.borrow_mut().extend(sizes);
        Ok(Self {
            cursor,
            heading: Some(builder.origin()),
            inlined: Some((name, attributes)),
            ..Self::new(text, builder)?
        })
    }

    fn header(&mut self, open_weights: OpenWeights) -> Result<()> {
        let version = self.cursor.eat("unfuse")?.then(|| self.version()).transpose()?;
        if self.cursor.eat("weights")? {
            let name = self.cursor.name()?;
            let digest = self.cursor.eat("digest")?.then(|| self.cursor.name()).transpose()?;
            let expected = weights::Expected { name: &name, digest: digest.as_deref(), version };
            self.stored = weights::read(&open_weights(&name)?, expected)?;
        }
        Ok(())
    }

    fn target(&mut self) -> Result<&'t str> {
        if !self.cursor.eat("target")? {
            return Ok("");
        }
        self.builder.mark_fitted();
        self.cursor.braced_text()
    }

    fn metadata(&mut self) -> Result<()> {
        while self.cursor.eat("metadata")? {
            let key = self.cursor.name()?;
            self.cursor.expect("=")?;
            self.builder.set_metadata(key, self.cursor.name()?);
        }
        Ok(())
    }

    fn version(&mut self) -> Result<i128> {
        match self.cursor.token {
            Token::Number(Scalar::Int(version @ 1..=VERSION)) => self.cursor.advance().map(|_| version),
            Token::Number(Scalar::Int(version @ 1..)) => {
                Err(error!("it has format version {version}, and the newest known is {VERSION}").help("upgrade unfuse"))
            }
            _ => Err(self.cursor.unexpected("a format version")),
        }
    }

    fn function(&mut self) -> Result<IndexMap<Cow<'t, str>, Expr<'g>>> {
        self.cursor.expect("fn")?;
        self.cursor.name()?;
        self.cursor.expect("(")?;
        let inputs = self
            .cursor
            .list(")", |cursor| Ok((cursor.offset, cursor.name()?, cursor.expect(":").and_then(|()| cursor.ty())?)))?;
        for (offset, name, ty) in inputs {
            let input = self.builder.input(&*name, ty);
            self.name_sizes(&self.new_sizes([ty]), [(ty, input)]);
            let defined = self.builder.status().and_then(|()| self.define(name, input));
            defined.map_err(|error| self.cursor.locate(offset, error))?;
        }
        self.statements()?;
        let outputs = self.outputs()?;
        if self.cursor.token == Token::End { Ok(outputs) } else { Err(self.cursor.unexpected("the end of the text")) }
    }

    /// What follows `return`, up to the closing brace.
    pub(super) fn outputs(&mut self) -> Result<IndexMap<Cow<'t, str>, Expr<'g>>> {
        let mut outputs = IndexMap::new();
        self.cursor.list("}", |cursor| {
            let offset = cursor.offset;
            let name = cursor.is_before("=").then(|| cursor.name()).transpose()?;
            cursor.eat("=")?;
            let (own, value) = lookup(cursor, &self.scope)?;
            match outputs.insert(name.unwrap_or(own), value) {
                None => Ok(()),
                Some(_) => {
                    Err(cursor.locate(offset, error!("two outputs have this name").help("write `other = name`")))
                }
            }
        })?;
        Ok(outputs)
    }

    pub(super) fn define(&mut self, name: Cow<'t, str>, value: Expr<'g>) -> Result<()> {
        ensure!(!self.scope.contains_key(&name), "{name:?} is defined twice");
        self.scope.insert(name, value);
        Ok(())
    }

    /// From an opening brace to `return`.
    pub(super) fn statements(&mut self) -> Result<()> {
        self.cursor.expect("{")?;
        while !self.cursor.eat("return")? {
            let offset = self.cursor.offset;
            self.statement().map_err(|error| self.cursor.locate(offset, error))?;
        }
        Ok(())
    }

    /// `a: f32[n], b = op(x, 1.0, axis=0)` or `require n <= 512`
    fn statement(&mut self) -> Result<()> {
        if let Some(heading) =
            self.inlined.is_none().then(|| Heading::in_gap(self.cursor.gap(), self.builder)).flatten()
        {
            self.heading = heading.map(|heading| self.origin_of(heading));
        }
        if self.cursor.eat("require")? {
            let guard = self.cursor.guard()?;
            self.builder.set_origin(self.inlined.and(self.heading).unwrap_or_default());
            if guard == Guard::NEVER && self.depth > 0 {
                self.builder.assume([guard]);
                return Ok(());
            }
            return self.builder.require(guard, || format!("{guard} never holds"));
        }
        if !matches!(self.cursor.token, Token::Word(_) | Token::Quoted(_)) {
            return Err(self.cursor.unexpected("a statement or `return`"));
        }
        let targets = self.cursor.list("=", |cursor| {
            let name = (!cursor.eat("_")?).then(|| cursor.name()).transpose()?;
            Ok((name, cursor.eat(":")?.then(|| cursor.ty()).transpose()?))
        })?;
        let offset = self.cursor.offset;
        let op = self.cursor.name()?;
        let name = targets[0].0.as_deref().unwrap_or("_");
        let declared = targets[0].1;
        match self.heading {
            Some(origin) => self.builder.set_origin(origin),
            None => self.builder.begin(name, &*op),
        }
        self.cursor.expect("(")?;
        let new_sizes = self.new_sizes(targets.iter().filter_map(|(_, declared)| *declared));
        self.builder.suggest_names(new_sizes.iter().map(|symbol| symbol.name().to_owned()));
        let results = self.arguments().and_then(|arguments| match &*op {
            "if" => self.branch(arguments),
            "loop" => self.repeat(arguments),
            "size" => self.size(arguments),
            _ => self.apply(&op, name, declared, arguments),
        });
        let results = self
            .builder
            .status()
            .and(results)
            .map_err(|error| self.cursor.locate(offset, self.builder.blame(error)))?;
        ensure!(
            targets.len() <= results.len(),
            "{} names are given to {} results of {op}",
            targets.len(),
            results.len()
        );
        let computes_sizes = || matches!(&*op, "if" | "loop") || !results[0].op().sizes().is_empty();
        let new_sizes = if new_sizes.is_empty() || computes_sizes() { new_sizes } else { Default::default() };
        self.name_sizes(
            &new_sizes,
            targets.iter().zip(&results).filter_map(|((_, ty), &result)| Some(((*ty)?, result))),
        );
        for ((name, declared), result) in targets.into_iter().zip(results) {
            let declared = declared.map(|ty| self.in_named_sizes(&new_sizes, ty));
            let typed =
                declared.filter(|ty| ty.dtype == result.dtype()).map_or(result, |ty| result.assume_shape(ty.shape));
            if let Some(ty) = declared.filter(|ty| *ty != typed.ty() || self.builder.status().is_err()) {
                return Err(self.builder.blame(error!("the result is declared {ty}, but it is {}", result.ty())));
            }
            name.map(|name| self.define(name, typed)).transpose()?;
        }
        Ok(())
    }

    fn origin_of(&mut self, Heading { source, backward }: Heading) -> Origin {
        let origin = self.sources.entry(source).or_insert_with_key(|source| {
            self.builder.begin(&source.name, &source.op);
            self.builder.origin()
        });
        Origin { backward, ..*origin }
    }

    pub(super) fn arguments(&mut self) -> Result<Arguments<'t, 'g>> {
        let mut arguments = Arguments::default();
        let variables = self.inlined.map_or(&[][..], |(_, attributes)| attributes);
        let variable =
            |token: &Token| variables.iter().find(|(name, _)| *token == Token::Word(name)).map(|(_, attr)| attr);
        self.cursor.list(")", |cursor| {
            match cursor.token {
                Token::Word(key) if cursor.is_before("=") => {
                    cursor.advance().and_then(|_| cursor.advance())?;
                    let attr = match variable(&cursor.token).filter(|_| cursor.is_before(",") || cursor.is_before(")"))
                    {
                        Some(attr) => cursor.advance().map(|_| attr.clone())?,
                        None => cursor.attr()?,
                    };
                    arguments
                        .attributes
                        .push((key, if matches!(key, "stored" | "as") { attr } else { cursor.resolved(attr) }));
                }
                Token::Mark("...") => {
                    return Err(
                        error!("its numbers were left out of this listing").help("save the program with -o FILE.uf")
                    );
                }
                Token::Word("_") => cursor.advance().map(|_| arguments.operands.push(Argument::Absent))?,
                ref token if let Some(attr) = variable(token) => {
                    arguments.operands.push(Argument::Literal(number(attr)?));
                    cursor.advance()?;
                }
                _ => arguments.operands.push(match cursor.literal()? {
                    Some(literal) => Argument::Literal(number(&literal)?),
                    None => Argument::Value(lookup(cursor, &self.scope)?.1),
                }),
            }
            Ok(())
        })?;
        Ok(arguments)
    }

    fn apply(&mut self, op: &str, name: &str, declared: Option<Type>, given: Arguments<'t, 'g>) -> Result<Values<'g>> {
        let builder = self.builder;
        if let Some((own, _)) = self.inlined {
            ensure!(op != own, "a function cannot call itself");
            ensure!(op != "weight", "a function cannot hold a weight: make it an operand, or a const");
        }
        if op == "const" || op == "weight" {
            let ty =
                declared.ok_or_else(|| error!("it needs a type").help(format!("write `{name}: f32[3] = {op}(..)`")))?;
            return self.data(ty, op, name, &given).map(|data| values![data]);
        }
        // A number takes the dtype of the first tensor that is not a condition.
        let tensors = given.operands.iter().skip(usize::from(op == "select"));
        let dtype =
            tensors.filter_map(|operand| if let Argument::Value(x) = operand { Some(x.dtype()) } else { None }).next();
        let dtype = dtype.or(declared.map(|ty| ty.dtype)).unwrap_or(DType::F32);
        let operand = |argument: &Argument<'g>| match *argument {
            Argument::Absent => Ok(None),
            Argument::Literal(value) => held(value, dtype).map(|value| Some(builder.scalar(dtype, value))),
            Argument::Value(value) => Ok(Some(value)),
        };
        let operands: Vec<_> = given.operands.iter().map(operand).collect::<Result<_>>()?;
        let Some(prim) = Prim::from_attributes(op, &given.attributes)? else {
            let composite = crate::format::find_composite(op).ok_or_else(|| {
                let composites = decomp::composites();
                error!("there is no op named {op:?}")
                    .suggest(op, PRIMITIVES.iter().map(|entry| entry.name).chain(composites.iter().map(|op| op.name())))
            })?;
            return builder.call_shared(self.configure(&*composite, given.attributes)?, &operands);
        };
        let operands: Values =
            operands.into_iter().collect::<Option<_>>().ok_or_else(|| error!("{op} has no optional operand"))?;
        Ok(values![match (&prim, &operands[..]) {
            (Prim::Select, &[condition, then, otherwise]) => select(condition, then, otherwise),
            (_, &[a, b]) if prim.is_elementwise() => a.binary(prim, b.into()),
            _ => builder.apply(prim, &operands),
        }])
    }

    /// `const(2.0)`, `const(values=[1, 2])` or `weight(stored=key)`
    fn data(&self, ty: Type, op: &str, name: &str, given: &Arguments) -> Result<Expr<'g>> {
        let shape = || ty.shape.known().ok_or_else(|| error!("the shape {} must be known", ty.shape));
        let tensor = match (&given.operands[..], &given.attributes[..]) {
            (&[Argument::Literal(value)], []) if op == "const" => {
                return Ok(self.builder.full(ty, held(value, ty.dtype)?));
            }
            ([], [("values", Attr::List(items)), ("trained", Attr::Bool(true))])
                if op == "weight" && ty.shape.is_empty() =>
            {
                let [item] = &items[..] else { bail!("{} values do not fill {ty}", items.len()) };
                return Ok(self
                    .builder
                    .parameter(name, Tensor::from_scalars(ty.dtype, &[], [held(number(item)?, ty.dtype)?])));
            }
            ([], [("values", Attr::List(items))]) => {
                ensure!(ty.shape.numel() == items.len() as i64, "{} values do not fill {ty}", items.len());
                let values: Vec<_> = items.iter().map(|item| held(number(item)?, ty.dtype)).try_collect()?;
                let flat = Tensor::from_scalars(ty.dtype, &[values.len()], values);
                Tensor::from_bytes(ty.dtype, &shape()?, flat.bytes().clone())?
            }
            ([], [("stored", Attr::Text(key))]) => {
                let tensor = self.stored.get(key).ok_or_else(|| error!("the file of weights has no tensor {key:?}"))?;
                ensure!(
                    Type::of(tensor) == ty,
                    "it is declared {ty}, but the file of weights holds {}",
                    Type::of(tensor)
                );
                tensor.clone()
            }
            _ => bail!("{op} takes `values=[..]` or `stored=name`"),
        };
        Ok(if op == "weight" { self.builder.weight(name, tensor) } else { self.builder.constant(tensor) })
    }

    /// Spells out shortened attribute names, and gives a random op a stream of its own.
    fn configure(&mut self, op: &dyn Composite, mut attributes: Vec<(&'t str, Attr)>) -> Result<Arc<dyn Composite>> {
        let known: Vec<_> = op.attributes().into_iter().map(|(name, _)| name).collect();
        for (key, _) in attributes.iter_mut().filter(|(key, _)| key.len() >= 3) {
            *key = known.iter().filter(|name| name.starts_with(*key)).exactly_one().map_or(*key, |name| name);
        }
        if known.contains(&"stream") && attributes.iter().all(|(key, _)| *key != "stream") {
            let stream = self.last_stream.map_or_else(|| self.largest_written_stream(), Ok)? + 1;
            self.last_stream = Some(stream);
            attributes.push(("stream", Attr::Number(Scalar::Int(stream))));
        }
        op.configured(&attributes)
    }

    fn largest_written_stream(&self) -> Result<i128> {
        let mut cursor = self.start.clone();
        let mut largest = -1;
        while cursor.token != Token::End {
            let named = matches!(cursor.advance()?, Token::Word(key) if key.len() >= 3 && "stream".starts_with(key));
            if named
                && cursor.eat("=")?
                && let Token::Number(Scalar::Int(stream)) = cursor.token
            {
                largest = largest.max(stream);
            }
        }
        Ok(largest)
    }
}

pub(super) fn lookup<'t, 'g>(cursor: &mut Cursor<'t, 'g>, scope: &Scope<'t, 'g>) -> Result<(Cow<'t, str>, Expr<'g>)> {
    let offset = cursor.offset;
    let name = cursor.name()?;
    let value = scope.get(&name).ok_or_else(|| {
        let known = scope.keys().map(|known| &**known).sorted();
        cursor.locate(offset, error!("{name:?} is not defined above this line").suggest(&name, known))
    })?;
    Ok((name, *value))
}

fn number(attr: &Attr) -> Result<Scalar> {
    match *attr {
        Attr::Number(value) => Ok(value),
        Attr::Bool(value) => Ok(value.into()),
        _ => bail!("expected a number, found {attr}"),
    }
}

/// A float type rounds a number. Any other must hold it exactly.
fn held(value: Scalar, dtype: DType) -> Result<Scalar> {
    let cast = value.cast(dtype);
    let exact = cast == value || matches!(value, Scalar::Float(value) if cast.to_f64() == value);
    ensure!(dtype.is_float() || exact, "{dtype} cannot hold {}", Attr::Number(value));
    Ok(cast)
}
