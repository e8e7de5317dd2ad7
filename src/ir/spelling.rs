//! A primitive as a name and attributes, and back.

use std::sync::Arc;

use super::{Attr, AttrValue, Binary, Conv, ConvRole, Dot, Prim, Unary};
use crate::error::{Result, error};
use crate::shape::{Axes, Dim, Shape};

impl Prim {
    /// Every attribute, but for a constant's data.
    pub fn attributes(&self) -> Vec<(&'static str, Attr)> {
        self.spelt(true)
    }

    /// The attributes that the text form states: not those that have their default.
    pub(crate) fn stated_attributes(&self) -> Vec<(&'static str, Attr)> {
        self.spelt(false)
    }

    fn spelt(&self, with_defaults: bool) -> Vec<(&'static str, Attr)> {
        macro_rules! list {
            ($($name:literal = $value:expr $(, if $shown:expr)?);*) => {
                [$((true $(&& (with_defaults || $shown))?).then(|| ($name, $value.to_attr()))),*].into_iter().flatten().collect()
            };
        }
        let stepping = |steps: &Axes| steps.iter().any(|&step| step != 1);
        match self {
            Self::Const(_) | Self::Unary(_) | Self::Binary(_) | Self::Select => vec![],
            Self::Iota(len) => list!("len" = len),
            Self::Dim { values, shape } if shape.is_empty() && !with_defaults => list!("value" = values[0]),
            Self::Dim { values, shape } => list!("values" = values; "shape" = shape, if shape.rank() != 1),
            Self::Random { dtype, shape, stream, seed } => {
                list!("dtype" = dtype; "shape" = shape; "stream" = stream; "seed" = seed, if seed.is_some())
            }
            Self::Cast(to) | Self::Bitcast(to) => list!("to" = to),
            Self::Compare(op) => list!("op" = op),
            Self::Bitwise(op) => list!("op" = op),
            Self::Reshape(shape) => list!("shape" = shape),
            Self::Transpose(axes) | Self::Reverse(axes) | Self::Mean { axes } => list!("axes" = axes),
            Self::Broadcast { shape, axes } => list!("shape" = shape; "axes" = axes, if !axes.is_empty()),
            Self::Slice { starts, sizes, steps } => {
                list!("starts" = starts; "shape" = sizes; "steps" = steps, if stepping(steps))
            }
            Self::Pad { low, high } => list!("low" = low; "high" = high),
            Self::Concat { axis } | Self::ArgMax { axis } | Self::ArgSort { axis } => list!("axis" = axis),
            Self::Gather { axis, batch } => list!("axis" = axis; "batch" = batch, if *batch > 0),
            Self::Scatter { axis, batch, combine } => {
                list!("axis" = axis; "batch" = batch, if *batch > 0; "op" = combine, if combine.is_some())
            }
            Self::Reduce { op, axes } => list!("op" = op; "axes" = axes),
            Self::Scan { op, axis } => list!("op" = op; "axis" = axis),
            Self::Dot(dot) => list!(
                "batch" = dot.batch.to_vec(), if !dot.batch[0].is_empty();
                "contract" = dot.contract.to_vec();
                "wide" = dot.wide, if dot.wide
            ),
            Self::Conv(conv) => list!(
                "role" = conv.role, if conv.role != ConvRole::Output;
                "size" = conv.size;
                "strides" = conv.strides, if stepping(&conv.strides);
                "dilations" = conv.dilations, if stepping(&conv.dilations);
                "pads" = conv.pads, if conv.pads.iter().any(|&pad| pad != 0);
                "groups" = conv.groups, if conv.groups != 1
            ),
        }
    }

    /// The primitive of this name, if there is one other than `const`.
    pub fn from_attributes(name: &str, attributes: &[(&str, Attr)]) -> Result<Option<Self>> {
        let mut reader = Reader { name, attributes, known: Vec::new() };
        let prim = reader.read()?;
        if prim.is_some() {
            Attr::check_names(name, attributes, &reader.known)?;
        }
        Ok(prim)
    }
}

struct Reader<'a> {
    name: &'a str,
    attributes: &'a [(&'a str, Attr)],
    known: Vec<&'static str>,
}

impl Reader<'_> {
    fn optional<T: AttrValue>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.known.push(key);
        Attr::find(self.attributes, key)
    }

    fn get<T: AttrValue>(&mut self, key: &'static str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| error!("{} needs the attribute {key}", self.name))
    }

    fn steps(&mut self, key: &'static str, like: Shape) -> Result<Axes> {
        Ok(self.optional(key)?.unwrap_or_else(|| Axes::from_elem(1, like.len())))
    }

    fn pair(&mut self, key: &'static str) -> Result<[Axes; 2]> {
        let lists: Option<Vec<Axes>> = self.optional(key)?;
        lists.map_or(Ok(Default::default()), |lists| {
            lists.try_into().map_err(|_| error!("{key} needs two lists of axes"))
        })
    }

    fn read(&mut self) -> Result<Option<Prim>> {
        Ok(Some(match self.name {
            "iota" => Prim::Iota(self.get("len")?),
            "dim" => match self.optional::<Dim>("value")? {
                Some(value) => Prim::Dim { values: [value].into(), shape: Shape::scalar() },
                None => {
                    let values: Shape = self.get("values")?;
                    Prim::Dim { values, shape: self.optional("shape")?.unwrap_or([values.len()].into()) }
                }
            },
            "random" => Prim::Random {
                dtype: self.get("dtype")?,
                shape: self.get("shape")?,
                stream: self.get("stream")?,
                seed: self.optional("seed")?,
            },
            "cast" => Prim::Cast(self.get("to")?),
            "bitcast" => Prim::Bitcast(self.get("to")?),
            "compare" => Prim::Compare(self.get("op")?),
            "bitwise" => Prim::Bitwise(self.get("op")?),
            "select" => Prim::Select,
            "reshape" => Prim::Reshape(self.get("shape")?),
            "transpose" => Prim::Transpose(self.get("axes")?),
            "broadcast" => {
                Prim::Broadcast { shape: self.get("shape")?, axes: self.optional("axes")?.unwrap_or_default() }
            }
            "slice" => {
                let starts = self.get("starts")?;
                Prim::Slice { starts, sizes: self.get("shape")?, steps: self.steps("steps", starts)? }
            }
            "pad" => Prim::Pad { low: self.get("low")?, high: self.get("high")? },
            "concat" => Prim::Concat { axis: self.get("axis")? },
            "reverse" => Prim::Reverse(self.get("axes")?),
            "gather" => Prim::Gather { axis: self.get("axis")?, batch: self.optional("batch")?.unwrap_or(0) },
            "scatter" => Prim::Scatter {
                axis: self.get("axis")?,
                batch: self.optional("batch")?.unwrap_or(0),
                combine: self.optional("op")?,
            },
            "reduce" => Prim::Reduce { op: self.get("op")?, axes: self.get("axes")? },
            "mean" => Prim::Mean { axes: self.get("axes")? },
            "argmax" => Prim::ArgMax { axis: self.get("axis")? },
            "scan" => Prim::Scan { op: self.get("op")?, axis: self.get("axis")? },
            "argsort" => Prim::ArgSort { axis: self.get("axis")? },
            "dot" => Prim::Dot(Arc::new(Dot {
                batch: self.pair("batch")?,
                contract: self.pair("contract")?,
                wide: self.optional("wide")?.unwrap_or(false),
            })),
            "conv" => {
                let size = self.get("size")?;
                Prim::Conv(Arc::new(Conv {
                    role: self.optional("role")?.unwrap_or(ConvRole::Output),
                    size,
                    strides: self.steps("strides", size)?,
                    dilations: self.steps("dilations", size)?,
                    pads: self.optional("pads")?.unwrap_or(size.map(|_| Dim::ZERO)),
                    groups: self.optional("groups")?.unwrap_or(1),
                }))
            }
            name => {
                return Ok(Unary::from_name(name).map(Prim::Unary).or(Binary::from_name(name).map(Prim::Binary)).ok());
            }
        }))
    }
}
