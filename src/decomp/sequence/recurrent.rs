//! RNN, GRU and LSTM layers, as loops over their steps. The inputs of all steps are projected by one product.

use std::ops::Range;

use crate::decomp::activation::{
    Clip, Elu, HardSigmoid, LeakyRelu, Relu, Sigmoid, Softplus, Softsign, ThresholdedRelu,
};
use crate::decomp::quantization::quantize::through_bytes;
use crate::decomp::{Fused, given};
use crate::error::{Result, ensure};
use crate::fused::recurrent::{Cell, Extras, Gate, Layer};
pub use crate::fused::recurrent::{Direction, GateFunction};
use crate::ir::{Args, Composite, Expr, Repeat, Type, Values, concat, einsum, select, stack};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

macro_rules! layers {
    ($(
        $(#[doc = $doc:literal])*
        $Op:ident $name:literal $source:literal ($($operand:literal),*) { $($flag:ident),* } = $Cell:ident $samples:expr;
    )*) => {$(
        composite! {
            $(#[doc = $doc])*
            /// The operands and results are ONNX's. `gates` lists each direction's functions, with a parameter for each
            /// in `alphas` and `betas`.
            pub struct $Op: $name("x", "w", "r", "bias?", "lengths?", "hidden?" $(, $operand)*) {
                direction: Direction = Direction::Forward,
                batch_first: bool = false,
                clip: Option<f64> = None,
                gates: Vec<GateFunction> = Vec::new(),
                alphas: Vec<f64> = Vec::new(),
                betas: Vec<f64> = Vec::new(),
                $($flag: bool = false,)*
            }
        }

        impl $Op {
            fn layer(&self) -> Result<Layer> {
                let Self { direction, batch_first, clip, $($flag,)* .. } = *self;
                let cell = Cell::$Cell { $($flag),* };
                let gates = gates(cell, direction, &self.gates, [&self.alphas, &self.betas])?;
                ensure!(clip.is_none_or(|clip| clip >= 0.0), "clip must not be negative");
                Ok(Layer { cell, direction, batch_first, clip, gates })
            }
        }

        impl Composite for $Op {
            fn infer(&self, args: Args) -> Result<Vec<Type>> {
                Ok(Operands::new(&self.layer()?, args)?.types)
            }

            fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
                run_layer(&self.layer()?, args)
            }

            fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
                let [x, w, r, bias, lengths, hidden, cell, peepholes] = std::array::from_fn(|at| given(args, at));
                Some(self.layer().ok()?.run([x?, w?, r?], &Extras { bias, lengths, hidden, cell, peepholes }))
            }

            fn samples(&self) -> &[&str] {
                &$samples
            }

            fn sources(&self) -> &[&str] {
                &[$source]
            }
        }
    )*};
}

layers! {
    /// A plain recurrent layer.
    Rnn "rnn" "onnx:RNN" () {} = Rnn [
        "f32[2, 1, 3], f32[1, 2, 3], f32[1, 2, 2], f32[1, 4]",
        "f32[n, 2, 2], f32[2, 2, 2], f32[2, 2, 2], _, i32[n] in 0..3, f32[n, 2, 2]; direction=bidirectional, batch_first=true",
    ];
    /// A layer of gated recurrent units.
    Gru "gru" "onnx:GRU" () { linear_before_reset } = Gru [
        "f32[2, 1, 3], f32[1, 6, 3], f32[1, 6, 2], f32[1, 12]",
        "f32[t, n, 2], f32[1, 6, 2], f32[1, 6, 2], f32[1, 12], _, f32[1, n, 2]; direction=reverse, linear_before_reset=true",
    ];
    /// A layer of long short-term memory. With `quantized`, the products read `x` and each step's hidden states
    /// through `dynamic_quantize`.
    Lstm "lstm" "onnx:LSTM" ("cell?", "peepholes?") { couple_gates, quantized } = Lstm [
        "f32[2, 1, 3], f32[1, 8, 3], f32[1, 8, 2], f32[1, 16]",
        "f32[t, n, 2], f32[1, 8, 2], f32[1, 8, 2], _, i32[n] in 0..3, f32[1, n, 2], f32[1, n, 2], f32[1, 6]; clip=3",
        "f32[2, 2, 3], f32[1, 8, 3], f32[1, 8, 2]; quantized=true",
    ];
}

fn gates(
    cell: Cell,
    direction: Direction,
    functions: &[GateFunction],
    [alphas, betas]: [&[f64]; 2],
) -> Result<Vec<Gate>> {
    use GateFunction::{Sigmoid, Tanh};
    let usual: &[_] = match cell {
        Cell::Rnn => &[Tanh],
        Cell::Gru { .. } => &[Sigmoid, Tanh],
        Cell::Lstm { .. } => &[Sigmoid, Tanh, Tanh],
    };
    let usual = usual.repeat(1 + usize::from(direction == Direction::Both));
    let functions = if functions.is_empty() { &usual } else { functions };
    ensure!(functions.len() == usual.len(), "it needs {} gate functions, but has {}", usual.len(), functions.len());
    let parameter = |list: &[f64], position: usize| list.get(position).copied().unwrap_or(0.0);
    let gate =
        |(position, &function)| Gate { function, alpha: parameter(alphas, position), beta: parameter(betas, position) };
    Ok(functions.iter().enumerate().map(gate).collect())
}

fn activate(Gate { function, alpha, beta }: Gate, x: Expr) -> Expr {
    match function {
        GateFunction::Relu => x.call(Relu {}),
        GateFunction::Tanh => x.tanh(),
        GateFunction::Sigmoid => x.call(Sigmoid {}),
        GateFunction::Affine => alpha * x + beta,
        GateFunction::LeakyRelu => x.call(LeakyRelu { alpha }),
        GateFunction::ThresholdedRelu => x.call(ThresholdedRelu { alpha }),
        GateFunction::ScaledTanh => alpha * (beta * x).tanh(),
        GateFunction::HardSigmoid => x.call(HardSigmoid { alpha, beta }),
        GateFunction::Elu => x.call(Elu { alpha }),
        GateFunction::Softsign => x.call(Softsign {}),
        GateFunction::Softplus => x.call(Softplus {}),
    }
}

/// A layer's operands, checked and widened, with the steps or the directions as their first axis.
struct Operands<'g> {
    x: Expr<'g>,
    w: Expr<'g>,
    r: Expr<'g>,
    bias: Option<Expr<'g>>,
    lengths: Option<Expr<'g>>,
    /// The hidden state and the cell state.
    start: [Expr<'g>; 2],
    peepholes: Option<Expr<'g>>,
    types: Vec<Type>,
}

impl<'g> Operands<'g> {
    fn new(layer: &Layer, args: Args<'_, 'g>) -> Result<Self> {
        let input = args.float("x")?;
        let r = args.get("r");
        ensure!(
            input.rank() == 3 && r.rank() == 3,
            "x and r must have 3 axes, but they are {} and {}",
            input.ty(),
            r.ty()
        );
        let order: &[usize] = if layer.batch_first { &[1, 0, 2] } else { &[0, 1, 2] };
        let x = input.widened().transpose(order);
        let directions = Dim::from(1 + usize::from(layer.direction == Direction::Both));
        let batch = x.dim(1);
        let size = r.dim(2);
        let of_lstm = |name| matches!(layer.cell, Cell::Lstm { .. }).then(|| args.optional(name)).flatten();
        let (rows, states) = match layer.cell {
            Cell::Rnn => (size, 1),
            Cell::Gru { .. } => (size * 3, 1),
            Cell::Lstm { .. } => (size * 4, 2),
        };
        let shaped = |arg: Option<Expr<'g>>, shape: Shape| arg.map(|arg| arg.assume_shape(shape).cast_like(x));
        let state = Type::new(x.dtype(), [directions, batch, size]);
        let start = |arg| {
            let given = shaped(arg, state.shape.pick(order));
            given.map_or_else(|| args.builder().full(state, 0.0), |given| given.transpose(order))
        };
        let all = state.shape.splice(0..0, &[x.dim(0)]);
        let all = if layer.batch_first { all.pick(&[2, 0, 1, 3]) } else { all };
        let shapes = [all].into_iter().chain(vec![state.shape.pick(order); states]);
        Ok(Self {
            x,
            w: args.get("w").assume_shape([directions, rows, x.dim(2)].into()).cast_like(x),
            r: r.assume_shape([directions, rows, size].into()).cast_like(x),
            bias: shaped(args.optional("bias"), [directions, rows * 2].into()),
            lengths: args.optional("lengths").map(|lengths| lengths.assume_shape([batch].into()).cast(DType::I64)),
            start: [start(args.optional("hidden")), start(of_lstm("cell"))],
            peepholes: shaped(of_lstm("peepholes"), [directions, size * 3].into()),
            types: shapes.map(|shape| Type::new(input.dtype(), shape)).collect(),
        })
    }
}

/// The weights of one direction of a layer, and its step. x is a step's input, already projected and with its biases.
struct Recurrence<'a, 'g> {
    layer: &'a Layer,
    gates: &'a [Gate],
    r: Expr<'g>,
    /// The recurrent bias, where it cannot be added to the projected inputs.
    inner_bias: Option<Expr<'g>>,
    peepholes: Option<Expr<'g>>,
}

/// `h Rᵀ`, where b is the batch, u a unit of the state and g a unit of a gate.
fn recalled<'g>(h: Expr<'g>, r: Expr<'g>) -> Expr<'g> {
    einsum("bu,gu->bg", [h, r])
}

/// What a layer's products read in place of `x`.
fn as_multiplied<'g>(layer: &Layer, x: Expr<'g>) -> Expr<'g> {
    if layer.is_quantized() { through_bytes(x) } else { x }
}

impl<'g> Recurrence<'_, 'g> {
    /// The next hidden and cell states.
    fn step(&self, x: Expr<'g>, [h, c]: [Expr<'g>; 2]) -> [Expr<'g>; 2] {
        match self.layer.cell {
            Cell::Rnn => [self.f(x + recalled(h, self.r)), c],
            Cell::Gru { linear_before_reset } => [self.gru(x, h, linear_before_reset), c],
            Cell::Lstm { couple_gates, .. } => self.lstm(x, [h, c], couple_gates),
        }
    }

    /// Cho et al., 2014. The gates lie in the order update, reset, candidate.
    fn gru(&self, x: Expr<'g>, h: Expr<'g>, linear_before_reset: bool) -> Expr<'g> {
        let from_h = recalled(h, if linear_before_reset { self.r } else { self.gates_of(self.r, 0, 0..2) });
        let from_h = self.inner_bias.map_or(from_h, |bias| from_h + bias);
        let [update, reset] = self.split(self.f(self.gates_of(x, 1, 0..2) + self.gates_of(from_h, 1, 0..2)));
        let memory = match linear_before_reset {
            true => reset * self.gates_of(from_h, 1, 2..3),
            false => recalled(reset * h, self.gates_of(self.r, 0, 2..3)),
        };
        let candidate = self.g(self.gates_of(x, 1, 2..3) + memory);
        (1.0 - update) * candidate + update * h
    }

    /// Hochreiter and Schmidhuber, 1997, with the peepholes of Gers and Schmidhuber, 2000.
    fn lstm(&self, x: Expr<'g>, [h, c]: [Expr<'g>; 2], couple_gates: bool) -> [Expr<'g>; 2] {
        let [input, output, forget, candidate] = self.split(x + recalled(as_multiplied(self.layer, h), self.r));
        let [p_input, p_output, p_forget] = self.peepholes.map_or([None; 3], |all| self.split(all).map(Some));
        let peeking = |sum: Expr<'g>, peephole: Option<Expr<'g>>, c: Expr<'g>| peephole.map_or(sum, |p| sum + p * c);

        let input = self.f(peeking(input, p_input, c));
        let forget = if couple_gates { 1.0 - input } else { self.f(peeking(forget, p_forget, c)) };
        let c = forget * c + input * self.g(candidate);
        let output = self.f(peeking(output, p_output, c));
        [output * activate(self.gates[2], c), c]
    }

    /// The function of the gates.
    fn f(&self, x: Expr<'g>) -> Expr<'g> {
        activate(self.gates[0], self.clipped(x))
    }

    /// The function of the candidate state.
    fn g(&self, x: Expr<'g>) -> Expr<'g> {
        activate(self.gates[1], self.clipped(x))
    }

    fn clipped(&self, x: Expr<'g>) -> Expr<'g> {
        let bound = |value: f64| Some(x.builder().scalar(x.dtype(), value));
        self.layer.clip.map_or(x, |clip| x.call_with(Clip::default(), &[bound(-clip), bound(clip)]))
    }

    /// The units of these gates, along an axis that holds those of all.
    fn gates_of(&self, x: Expr<'g>, axis: usize, gates: Range<usize>) -> Expr<'g> {
        let units = self.r.dim(1);
        x.narrow(axis, units * gates.start, units * gates.len())
    }

    /// The last axis, gate by gate.
    fn split<const GATES: usize>(&self, x: Expr<'g>) -> [Expr<'g>; GATES] {
        std::array::from_fn(|gate| self.gates_of(x, x.rank().saturating_sub(1), gate..gate + 1))
    }
}

fn run_layer<'g>(layer: &Layer, args: Args<'_, 'g>) -> Result<Values<'g>> {
    let Operands { x, w, r, bias, lengths, start, peepholes, types } = Operands::new(layer, args)?;
    let directions = 1 + usize::from(layer.direction == Direction::Both);
    let active = lengths.map(|lengths| args.builder().iota(x.dim(0)).unsqueeze(&[1]).lt(lengths).unsqueeze(&[2]));
    // What lies past a sequence's end may be NaN, and must not reach the weights' gradients.
    let x = active.map_or(x, |active| select(active, x, 0.0));
    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for (d, gates) in layer.gates.chunks(layer.gates.len() / directions).enumerate() {
        let rows = r.dim(1);
        let apart = layer.cell == Cell::Gru { linear_before_reset: true };
        let [outer, inner] = [Dim::ZERO, rows].map(|start| bias.map(|bias| bias.at(0, d).narrow(0, start, rows)));
        let projected = einsum("tbi,gi->tbg", [as_multiplied(layer, x), w.at(0, d)]);
        let input_bias = outer.zip(inner).map(|(outer, inner)| if apart { outer } else { outer + inner });
        let projected = input_bias.map_or(projected, |bias| projected + bias);
        let peepholes = peepholes.map(|peepholes| peepholes.at(0, d));
        let recurrence = Recurrence { layer, gates, r: r.at(0, d), inner_bias: inner.filter(|_| apart), peepholes };

        let sliced: Values = [projected].into_iter().chain(active).collect();
        let reverse = d == 1 || layer.direction == Direction::Reverse;
        let repeat =
            Repeat { reverse, carried: &start.map(|state| state.at(0, d)), sliced: &sliced, ..Repeat::default() };
        let looped = args.builder().repeat(repeat, |step| {
            let state = [step.carried[0], step.carried[1]];
            let next = recurrence.step(step.slices[0], state);
            let [h, c] =
                [0, 1].map(|i| step.slices.get(1).map_or(next[i], |&active| select(active, next[i], state[i])));
            Ok(values![h, c, h])
        })?;
        let state = [looped[0], looped[1]];
        let all = looped[2];
        // A sequence of no steps has no last state, and gives zeros.
        let [h, c] = state.map(|last| lengths.map_or(last, |lengths| select(lengths.gt(0).unsqueeze(&[1]), last, 0.0)));
        let finished = [active.map_or(all, |active| select(active, all, 0.0)), h, c];
        results.iter_mut().zip(finished).for_each(|(result, value)| result.push(value));
    }
    let joined = |(position, ty): (usize, &Type)| {
        let axis = usize::from(position == 0);
        let both = stack(&results[position], axis);
        if layer.batch_first { both.move_axis(axis + 1, 0) } else { both }.cast(ty.dtype)
    };
    Ok(types.iter().enumerate().map(joined).collect())
}

/// A weight or a bias of PyTorch or Paddle with its gates in our order, which is ONNX's. Theirs is input, forget, candidate,
/// output for the 4 gates of an LSTM, and reset, update, candidate for the 3 of a GRU.
pub fn in_our_gate_order(stacked: Expr, gates: usize) -> Expr {
    let order: &[usize] = match gates {
        4 => &[0, 3, 1, 2],
        3 => &[1, 0, 2],
        _ => &[0],
    };
    let units = stacked.dim(0) / order.len();
    concat(&order.iter().map(|&gate| stacked.narrow(0, units * gate, units)).collect::<Values>(), 0)
}
