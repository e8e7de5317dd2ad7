//! A file of functions in the text form: the user's own composites, and rules in place of ours.
//!
//! A function is read again at each call, on the call's own operands. So one text serves every size and float dtype.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::lexer::Token;
use super::read::{Reader, sample};
use super::syntax::Cursor;
use crate::decomp;
use crate::error::{Result, ensure, error};
use crate::format::file;
use crate::ir::{Args, Attr, Builder, Composite, Declaration, Expr, PRIMITIVES, Type, Values};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::Scalar;

/// `fn name(x: f32[n, d], epsilon=1e-5) { .. }`
#[derive(Clone, Debug)]
struct Function {
    definition: Arc<Definition>,
    attributes: Vec<(&'static str, Attr)>,
}

/// A composite's names must outlive it, so those of a function stay until the process ends.
#[derive(Debug)]
struct Definition {
    name: String,
    operands: Vec<&'static str>,
    types: Vec<Type>,
    sample: [&'static str; 1],
    file: PathBuf,
    text: Arc<str>,
    /// Where its body starts.
    body: usize,
}

/// The functions of a file, in order. Those with a new name can from now on be called by that name in any text.
pub fn read_rules(path: &Path) -> Result<Vec<Arc<dyn Composite>>> {
    let read = || {
        let text: Arc<str> = super::decode(&file::read(path)?)?.into();
        let builder = Builder::new();
        let mut cursor = Cursor::new(&text, &builder)?;
        if cursor.eat("unfuse")? {
            cursor.advance()?;
        }
        let mut functions: Vec<Arc<dyn Composite>> = Vec::new();
        while cursor.token != Token::End {
            let offset = cursor.offset;
            let function = Function::read(&mut cursor, &text, path)?;
            let added = function.add_after(&functions).map_err(|error| cursor.locate(offset, error))?;
            functions.push(added);
        }
        Ok(functions)
    };
    read().map_err(|error: crate::Error| error.in_file(path))
}

/// Whether a composite is a function of such a file.
pub fn is_function(op: &dyn Composite) -> bool {
    op.downcast::<Function>().is_some()
}

/// The function that stands in for an op with these attributes and operands, with those attributes.
///
/// A number that the function names may differ. Any other attribute must be as it states, or else be the op's default.
pub fn replacement(
    function: &dyn Composite,
    attributes: &[(&'static str, Attr)],
    defaults: &[(&'static str, Attr)],
    operands: &[Option<Type>],
) -> Option<Arc<dyn Composite>> {
    let function = function.downcast::<Function>()?;
    let stated = |name: &str| function.attributes.iter().find(|(own, _)| *own == name).map(|(_, attr)| attr);
    let is_allowed = |(name, attr): &(&'static str, Attr)| match stated(name) {
        Some(own) => own == attr || matches!((own, attr), (Attr::Number(Scalar::Float(_)), Attr::Number(_))),
        None => defaults.contains(&(*name, attr.clone())),
    };
    let types = &function.definition.types;
    let fits = |(due, found): (&Type, &Option<Type>)| found.is_some_and(|found| takes(*due, found));
    let has_operands = operands.iter().flatten().count() == types.len() && types.iter().zip(operands).all(fits);
    let own = attributes.iter().filter(|(name, _)| stated(name).is_some()).cloned().collect_vec();
    (has_operands && attributes.iter().all(is_allowed)).then(|| function.configured(&own).ok())?
}

/// Whether a parameter's dtype and fixed sizes allow an operand. Shapes are aligned at their last axes.
fn takes(due: Type, found: Type) -> bool {
    let sizes = due.shape.iter().rev().zip(found.shape.iter().rev());
    let same_kind = due.dtype == found.dtype || due.dtype.is_float() && found.dtype.is_float();
    same_kind && sizes.into_iter().all(|(due, found)| due.known().is_none() || due == found)
}

fn leaked(name: impl Into<String>) -> &'static str {
    name.into().leak()
}

impl Function {
    fn read(cursor: &mut Cursor, text: &Arc<str>, file: &Path) -> Result<Self> {
        cursor.expect("fn")?;
        let name = cursor.name()?.into_owned();
        cursor.expect("(")?;
        let mut operands = Vec::new();
        let mut attributes = Vec::new();
        cursor.list(")", |cursor| {
            let name = leaked(cursor.name()?);
            if cursor.eat("=")? {
                attributes.push((name, cursor.attr()?));
            } else {
                cursor.expect(":")?;
                operands.push((name, cursor.ty()?));
            }
            Ok(())
        })?;
        let body = cursor.skip_block()?.offset;
        let (operands, types): (_, Vec<Type>) = operands.into_iter().unzip();
        let sample = [leaked(types.iter().join(", "))];
        let definition = Definition { name, operands, types, sample, file: file.into(), text: text.clone(), body };
        Ok(Self { definition: definition.into(), attributes })
    }

    /// Tries it on its own types, and registers it if its name is new.
    fn add_after(self, earlier: &[Arc<dyn Composite>]) -> Result<Arc<dyn Composite>> {
        let name = self.name();
        ensure!(earlier.iter().all(|other| other.name() != name), "{name:?} is defined twice");
        ensure!(!["if", "loop", "size", "const", "weight"].contains(&name), "{name:?} cannot have a rule");
        ensure!(!self.operands().is_empty(), "{name:?} needs an operand");
        sample(&self, self.definition.sample[0])?;
        let is_ours = PRIMITIVES.iter().any(|entry| entry.name == name)
            || decomp::find_any(name).is_some_and(|op| !is_function(&*op));
        let function: Arc<dyn Composite> = Arc::new(self);
        if !is_ours {
            decomp::register_function(function.clone());
        }
        Ok(function)
    }

    fn body<'g>(&self, operands: &[Expr<'g>]) -> Result<Values<'g>> {
        let Definition { operands: names, types, text, body, name: own_name, .. } = &*self.definition;
        let builder = operands[0].builder();
        let mut reader = Reader::inlining(text, *body, builder, own_name, &self.attributes)?;
        for ((&name, &due), &operand) in names.iter().zip(types).zip(operands) {
            reader.name_sizes(&reader.new_sizes([due]), [(due, operand)]);
            reader.define(name.into(), operand)?;
        }
        reader.statements()?;
        Ok(reader.outputs()?.into_values().collect())
    }
}

/// An operand in the rank of its parameter: leading axes are merged into the first, or axes of size 1 are added.
fn in_rank(x: Expr, rank: usize) -> Expr {
    match x.rank().checked_sub(rank) {
        _ if rank == 0 => x,
        Some(extra) => x.merge_axes(0..extra + 1),
        None => x.unsqueeze(&(0..rank - x.rank()).collect_vec()),
    }
}

/// A result with the leading axes of the first operand that it has them from.
fn with_axes_of<'g>(result: Expr<'g>, given: &[Expr<'g>], ranked: &[Expr<'g>]) -> Expr<'g> {
    let restored = |(given, ranked): (&Expr, &Expr)| match given.rank().checked_sub(ranked.rank()) {
        Some(0) => (result.shape() == ranked.shape()).then(|| result.shape()),
        Some(extra) => (result.shape().first() == ranked.shape().first())
            .then(|| result.shape().splice(0..1, &given.shape()[..=extra])),
        None => (result.shape() == ranked.shape()).then(|| given.shape()),
    };
    given.iter().zip(ranked).find_map(restored).map_or(result, |shape: Shape| result.reshape(shape))
}

impl Declaration for Function {
    fn name(&self) -> &str {
        &self.definition.name
    }

    fn doc(&self) -> &str {
        "A function of the target's rules.\n"
    }

    fn operands(&self) -> &[&str] {
        &self.definition.operands
    }

    fn attributes(&self) -> Vec<(&'static str, Attr)> {
        self.attributes.clone()
    }

    fn configured(&self, changed: &[(&str, Attr)]) -> Result<Arc<dyn Composite>> {
        Attr::check_names(self.name(), changed, &self.attributes.iter().map(|&(name, _)| name).collect_vec())?;
        let value = |(name, own): &(&'static str, Attr)| {
            (*name, changed.iter().find(|(other, _)| other == name).map_or(own, |(_, attr)| attr).clone())
        };
        Ok(Arc::new(Self {
            definition: self.definition.clone(),
            attributes: self.attributes.iter().map(value).collect(),
        }))
    }
}

impl Composite for Function {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let given = args.all().iter().flatten().copied().collect_vec();
        let mut ranked = Vec::new();
        for ((name, due), &operand) in self.operands().iter().zip(&self.definition.types).zip(&given) {
            let operand = in_rank(operand, due.shape.rank());
            let misfit = || format!("{name} of {} must be {due}, but it is {}", self.name(), operand.ty());
            if !takes(Type { shape: Shape::scalar(), ..*due }, operand.ty()) {
                return Err(error!("{}", misfit()));
            }
            let mut fixed =
                due.shape.iter().zip(operand.shape().dims()).filter(|(due, _)| matches!(due, Dim::Known(_)));
            fixed.try_for_each(|(&due, &found)| args.builder().require(Guard::Equal(found, due), misfit))?;
            ranked.push(operand);
        }
        let results = self.body(&ranked).map_err(|error| error.in_file(&self.definition.file))?;
        Ok(results.into_iter().map(|result| with_axes_of(result, &given, &ranked)).collect())
    }

    fn samples(&self) -> &[&str] {
        &self.definition.sample
    }
}
