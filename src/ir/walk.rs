//! Running a graph node by node, on values of any kind. The walk itself takes the branches and steps through the loops.

use itertools::Itertools;

use super::{Attr, AttrValue, BoundNode, Call, Graph, Loop, Node, Op, Origin, Prim, Type, Value};
use crate::error::{Result, ensure};
use crate::process;
use crate::shape::{Bindings, Dim, Shape};
use crate::tensor::{DType, Tensor};

/// About what a stacked value costs beside its elements.
const BYTES_PER_VALUE: usize = 256;

/// A back end's own kind of value.
pub trait Readable: Clone {
    /// Its elements. They are asked for only where they decide a branch, the end of a loop or a size.
    fn to_tensor(&self) -> Result<Tensor>;
}

impl Readable for Tensor {
    fn to_tensor(&self) -> Result<Tensor> {
        Ok(self.clone())
    }
}

/// What one run of a graph is given.
pub(crate) struct Run<'a> {
    inputs: &'a [Tensor],
    bindings: Bindings,
    seed: u64,
    before_step: BeforeStep<'a>,
}

/// It is asked before each step of a loop, and may end the run.
pub(crate) type BeforeStep<'a> = &'a dyn Fn() -> Result<()>;

impl<'a> Run<'a> {
    /// Checks the inputs, which are in order, against the graph's types and guards.
    pub fn new(graph: &Graph, inputs: &'a [Tensor], seed: u64) -> Result<Self> {
        Ok(Self { inputs, bindings: graph.bind(inputs)?, seed, before_step: &|| Ok(()) })
    }

    pub fn until(self, before_step: BeforeStep<'a>) -> Self {
        Self { before_step, ..self }
    }
}

impl Graph {
    /// Computes each node from its operands, and returns the wanted values. Any other is dropped after its last use.
    pub(crate) fn walk<T: Readable>(
        &self,
        run: &Run,
        wanted: &[Value],
        mut compute: impl FnMut(&BoundNode, &[T]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut walk = Walk { run, compute: &mut compute };
        let place = Place { graph: self, bindings: run.bindings.clone(), salt: 0, is_outermost: true };
        Ok(walk.nodes(place, Vec::new(), wanted)?.into_iter().map(|found| found.value).collect())
    }
}

/// A value, and its type in numbers.
#[derive(Clone)]
struct Typed<T> {
    value: T,
    ty: Type,
}

impl<T: Readable> Typed<T> {
    fn sizes(&self) -> Vec<usize> {
        self.ty.shape.known().unwrap_or_default()
    }

    fn scalar(&self) -> Result<Tensor> {
        let tensor = self.value.to_tensor()?;
        ensure!(tensor.numel() == 1, "a kernel has given {} for {}", Type::of(&tensor), self.ty);
        Ok(tensor)
    }

    fn is_true(&self) -> Result<bool> {
        Ok(self.scalar()?.get(0).to_f64() != 0.0)
    }
}

/// One time through one graph.
struct Place<'a> {
    graph: &'a Graph,
    bindings: Bindings,
    salt: u64,
    is_outermost: bool,
}

type Compute<'a, T> = &'a mut dyn FnMut(&BoundNode, &[T]) -> Result<Vec<T>>;

struct Walk<'a, T> {
    run: &'a Run<'a>,
    compute: Compute<'a, T>,
}

impl<T: Readable> Walk<'_, T> {
    fn nodes(&mut self, mut place: Place, region_inputs: Vec<Typed<T>>, wanted: &[Value]) -> Result<Vec<Typed<T>>> {
        let graph = place.graph;
        let mut uses = vec![0usize; graph.nodes.len()];
        let computed = || graph.iter().filter(|(_, node)| node.results() > 0);
        computed().flat_map(|(_, node)| &node.args).chain(wanted).for_each(|value| uses[value.index()] += 1);
        let mut live: Vec<Option<Typed<T>>> = vec![None; uses.len()];
        let mut take = |live: &mut [Option<Typed<T>>], value: &Value| {
            uses[value.index()] -= 1;
            let slot = &mut live[value.index()];
            if uses[value.index()] == 0 { slot.take() } else { slot.clone() }.expect("a value lives until its last use")
        };
        let mut region_inputs = region_inputs.into_iter();
        for (value, node) in computed() {
            if matches!(node.op, Op::Input) && !place.is_outermost {
                live[value.index()] = region_inputs.next();
                continue;
            }
            let operands = node.args.iter().map(|arg| take(&mut live, arg)).collect();
            let results = self.node(&mut place, value, operands).map_err(|error| graph.blame(node.origin, error))?;
            graph.results(value).zip(results).for_each(|(value, result)| live[value.index()] = Some(result));
        }
        Ok(wanted.iter().map(|value| take(&mut live, value)).collect())
    }

    fn node(&mut self, place: &mut Place, value: Value, mut operands: Vec<Typed<T>>) -> Result<Vec<Typed<T>>> {
        let graph = place.graph;
        let node = &graph[value];
        let results = match &node.op {
            Op::If(choice) => {
                let branch = &choice.branches[usize::from(!operands.remove(0).is_true()?)];
                self.region(branch, place, place.salt, operands)?
            }
            Op::Loop(repeat) => self.repeat(repeat, place, value, operands)?,
            Op::Size(_) => graph.bind_size(value, &operands[0].scalar()?, &mut place.bindings).map(|()| operands)?,
            _ => self.kernel(self.bound(place, value, node)?, operands)?,
        };
        if !node.op.sizes().is_empty() {
            graph.bind_results(value, results.iter().map(Typed::sizes), &mut place.bindings)?;
        }
        if !(node.op.is_flow() && place.is_outermost) {
            return Ok(results);
        }
        // So that every value of the graph passes a kernel under its own name.
        let named = |(value, result): (Value, Typed<T>)| {
            self.primitive(Prim::Reshape(result.ty.shape), result.ty, vec![result], node.origin, Some(value))
        };
        graph.results(value).zip(results).map(named).collect()
    }

    fn kernel(&mut self, node: BoundNode, operands: Vec<Typed<T>>) -> Result<Vec<Typed<T>>> {
        let results = (self.compute)(&node, &operands.into_iter().map(|operand| operand.value).collect_vec())?;
        ensure!(results.len() == node.types.len(), "it gives {} results of {}", results.len(), node.types.len());
        let typed = |(value, ty): (T, Type)| {
            let shape = if ty.shape.is_static() { ty.shape } else { value.to_tensor()?.shape().into() };
            Ok(Typed { value, ty: Type { shape, ..ty } })
        };
        results.into_iter().zip(node.types).map(typed).collect()
    }

    fn primitive(
        &mut self,
        prim: Prim,
        ty: Type,
        operands: Vec<Typed<T>>,
        origin: Origin,
        value: Option<Value>,
    ) -> Result<Typed<T>> {
        let operand_dtypes = operands.iter().map(|operand| operand.ty.dtype).collect();
        let node = BoundNode { value, origin, op: Op::Prim(prim), types: vec![ty], operand_dtypes };
        Ok(self.kernel(node, operands)?.remove(0))
    }

    fn constant(&mut self, tensor: Tensor, origin: Origin) -> Result<Typed<T>> {
        self.primitive(Prim::Const(tensor.clone()), Type::of(&tensor), Vec::new(), origin, None)
    }

    fn reshaped(&mut self, x: Typed<T>, shape: Shape, origin: Origin) -> Result<Typed<T>> {
        self.primitive(Prim::Reshape(shape), Type { shape, ..x.ty }, vec![x], origin, None)
    }

    fn region(&mut self, region: &Graph, around: &Place, salt: u64, inputs: Vec<Typed<T>>) -> Result<Vec<Typed<T>>> {
        let bindings = region.bind_region(&around.bindings, inputs.iter().map(Typed::sizes))?;
        let outputs = region.outputs.values().copied().collect_vec();
        self.nodes(Place { graph: region, bindings, salt, is_outermost: false }, inputs, &outputs)
    }

    fn repeat(
        &mut self,
        repeat: &Loop,
        place: &Place,
        value: Value,
        mut carried: Vec<Typed<T>>,
    ) -> Result<Vec<Typed<T>>> {
        let origin = place.graph[value].origin;
        let captured = carried.split_off(repeat.carried + repeat.sliced);
        let sliced = carried.split_off(repeat.carried);
        let mut stacks = vec![Vec::<Typed<T>>::new(); repeat.body.outputs.len() - repeat.carried];
        let mut stacked_bytes = 0usize;
        for index in repeat.indices(&place.bindings)? {
            if repeat.conditional && !carried[0].is_true()? {
                break;
            }
            (self.run.before_step)()?;
            let mut inputs = vec![self.constant(Tensor::scalar(index), origin)?];
            inputs.append(&mut carried);
            for whole in &sliced {
                inputs.push(self.slice(whole, index, origin)?);
            }
            inputs.extend_from_slice(&captured);
            carried = self.region(&repeat.body, place, Loop::salt(place.salt, index as u64), inputs)?;
            for (stack, row) in stacks.iter_mut().zip(carried.split_off(repeat.carried)) {
                stacked_bytes += BYTES_PER_VALUE + row.sizes().iter().product::<usize>() * DType::F64.size();
                stack.push(self.reshaped(row.clone(), row.ty.shape.splice(0..0, &[Dim::ONE]), origin)?);
                Loop::check_row(&stack[0].sizes()[1..], &row.sizes())?;
            }
            let is_time_to_ask = (index as u64).is_power_of_two();
            ensure!(
                !is_time_to_ask || process::fits_in_memory(4 * stacked_bytes),
                "there is not enough memory for what it stacks"
            );
        }
        for (mut rows, result) in stacks.into_iter().zip(place.graph.results(value).skip(repeat.carried)) {
            let dtype = place.graph[result].ty.dtype;
            if repeat.reverse {
                rows.reverse();
            }
            carried.push(match rows.first().map(|row| row.ty.shape.with(0, rows.len())) {
                Some(shape) => self.primitive(Prim::Concat { axis: 0 }, Type { dtype, shape }, rows, origin, None)?,
                None => self.constant(
                    Tensor::from_bytes(dtype, &place.graph.empty_stack(result, &place.bindings)?, &[][..])?,
                    origin,
                )?,
            });
        }
        Ok(carried)
    }

    fn slice(&mut self, whole: &Typed<T>, index: i64, origin: Origin) -> Result<Typed<T>> {
        let Type { dtype, shape } = whole.ty;
        let sizes = shape.with(0, 1);
        let slice =
            Prim::Slice { starts: shape.map(|_| Dim::ZERO).with(0, index), sizes, steps: vec![1; shape.rank()].into() };
        let row = self.primitive(slice, Type::new(dtype, sizes), vec![whole.clone()], origin, None)?;
        self.reshaped(row, shape.without(&[0]), origin)
    }

    fn bound(&self, place: &Place, value: Value, node: &Node) -> Result<BoundNode> {
        let Place { graph, ref bindings, salt, is_outermost } = *place;
        let fix = |dim| bindings.apply(dim);
        let salted = |seed: Option<u64>| seed.unwrap_or(self.run.seed).wrapping_add(salt);
        let op = match &node.op {
            Op::Input => {
                let position =
                    graph.inputs.binary_search_by(|_, input| input.cmp(&value)).expect("an input has a name");
                Op::Prim(Prim::Const(self.run.inputs[position].clone()))
            }
            Op::Weight(weight) => Op::Prim(Prim::Const(weight.tensor.clone())),
            Op::Prim(prim) => Op::Prim(match prim.map_dims(fix) {
                Prim::Random { dtype, shape, stream, seed } => {
                    Prim::Random { dtype, shape, stream, seed: Some(salted(seed)) }
                }
                prim => prim,
            }),
            Op::Call(call) => {
                let mut op = call.map_dims(fix)?;
                if node.op.draws()
                    && let Some(seed) = Attr::find(&op.attributes(), "seed")?
                {
                    op = op.configured(&[("seed", salted(seed).to_attr())])?;
                }
                Op::Call(Call { op, ..(**call).clone() }.into())
            }
            Op::If(_) | Op::Loop(_) | Op::Size(_) | Op::Result(_) => unreachable!("no kernel computes it"),
        };
        let is_undecided = |dim: &Dim| dim.symbol().is_some_and(|symbol| node.op.sizes().contains(&symbol));
        let sized = |Type { dtype, shape }| match shape.iter().any(is_undecided) {
            true => Ok(Type::new(dtype, shape.map(fix))),
            false => Ok(Type::new(dtype, bindings.sizes(shape)?)),
        };
        Ok(BoundNode {
            value: is_outermost.then_some(value),
            origin: node.origin,
            op,
            types: graph.result_types(value).into_iter().map(sized).collect::<Result<_>>()?,
            operand_dtypes: node.args.iter().map(|&arg| graph[arg].ty.dtype).collect(),
        })
    }
}
