//! RNN, GRU and LSTM layers, run one step of one sequence at a time.

use ndarray::{Array1, Array3, Array4, ArrayD, ArrayView1, Ix3, s};

use super::quantize::through_bytes;
use crate::error::{Result, ensure};
use crate::ir::keywords;
use crate::tensor::Tensor;

keywords! {
    pub enum Direction { Forward = "forward", Reverse = "reverse", Both = "bidirectional" }

    /// The function of a gate.
    pub enum GateFunction {
        Relu = "Relu", Tanh = "Tanh", Sigmoid = "Sigmoid", Affine = "Affine", LeakyRelu = "LeakyRelu",
        ThresholdedRelu = "ThresholdedRelu", ScaledTanh = "ScaledTanh", HardSigmoid = "HardSigmoid", Elu = "Elu",
        Softsign = "Softsign", Softplus = "Softplus",
    }
}

impl GateFunction {
    /// The usual alpha and beta, for each that it takes.
    pub fn defaults(self) -> [Option<f64>; 2] {
        match self {
            Self::Relu | Self::Tanh | Self::Sigmoid | Self::Softsign | Self::Softplus => [None, None],
            Self::LeakyRelu => [Some(0.01), None],
            Self::ThresholdedRelu | Self::Elu => [Some(1.0), None],
            Self::Affine => [Some(1.0), Some(0.0)],
            Self::ScaledTanh => [Some(1.0), Some(1.0)],
            Self::HardSigmoid => [Some(0.2), Some(0.5)],
        }
    }
}

/// A gate's function with its two parameters.
#[derive(Clone, Copy)]
pub struct Gate {
    pub function: GateFunction,
    pub alpha: f64,
    pub beta: f64,
}

impl Gate {
    fn apply(self, x: f64) -> f64 {
        let Self { function, alpha, beta } = self;
        match function {
            GateFunction::Relu => x.clamp(0.0, f64::INFINITY),
            GateFunction::Tanh => x.tanh(),
            GateFunction::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            GateFunction::Affine => alpha * x + beta,
            GateFunction::LeakyRelu if x < 0.0 => alpha * x,
            GateFunction::ThresholdedRelu if x <= alpha => 0.0,
            GateFunction::Elu if x < 0.0 => alpha * x.exp_m1(),
            GateFunction::LeakyRelu | GateFunction::ThresholdedRelu | GateFunction::Elu => x,
            GateFunction::ScaledTanh => alpha * (beta * x).tanh(),
            GateFunction::HardSigmoid => (alpha * x + beta).clamp(0.0, 1.0),
            GateFunction::Softsign => x / (1.0 + x.abs()),
            GateFunction::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cell {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm { couple_gates: bool, quantized: bool },
}

pub struct Layer {
    pub cell: Cell,
    pub direction: Direction,
    pub batch_first: bool,
    pub clip: Option<f64>,
    /// Those of the first direction, then those of the second.
    pub gates: Vec<Gate>,
}

/// The operands after x, w and r, in ONNX's layouts.
pub struct Extras<'a> {
    pub bias: Option<&'a Tensor>,
    pub lengths: Option<&'a Tensor>,
    pub hidden: Option<&'a Tensor>,
    pub cell: Option<&'a Tensor>,
    pub peepholes: Option<&'a Tensor>,
}

impl Layer {
    pub fn is_quantized(&self) -> bool {
        matches!(self.cell, Cell::Lstm { quantized: true, .. })
    }

    /// Every hidden state, the last one, and for an LSTM the last cell state.
    pub fn run(&self, [input, w, r]: [&Tensor; 3], extras: &Extras) -> Result<Vec<Tensor>> {
        let three =
            |x: &Tensor| x.to_array::<f64>().into_dimensionality::<Ix3>().expect("the composite checks the rank");
        let swap = |x: Array3<f64>| if self.batch_first { x.permuted_axes([1, 0, 2]) } else { x };
        let x = swap(three(input));
        let w = three(w);
        let r = three(r);
        let (steps, batch, _) = x.dim();
        let (directions, rows, size) = r.dim();
        let or_zeros =
            |x: Option<&Tensor>, n: usize| x.map_or(ArrayD::zeros(&[directions, n][..]), Tensor::to_array::<f64>);
        let bias = or_zeros(extras.bias, 2 * rows);
        let peepholes = or_zeros(extras.peepholes, 3 * size);
        let start = |x: Option<&Tensor>| x.map_or(Array3::zeros((directions, batch, size)), |x| swap(three(x)));
        let mut hidden = start(extras.hidden);
        let mut cell = start(extras.cell);
        let mut y = Array4::zeros((steps, directions, batch, size));

        let lengths: Vec<i64> = extras.lengths.map_or(vec![steps as i64; batch], Tensor::to_vec);
        for &length in &lengths {
            ensure!((0..=steps as i64).contains(&length), "a sequence length of {length} is not in 0 to {steps}");
        }
        let is_past_the_end = |t: usize, b: usize| t as i64 >= lengths[b];
        let as_multiplied = |x: Array3<f64>| match self.is_quantized() {
            true => three(&through_bytes(&Tensor::from_array(input.dtype().widened(), &x))),
            false => x,
        };
        let x = Array3::from_shape_fn(x.dim(), |(t, b, i)| if is_past_the_end(t, b) { 0.0 } else { x[(t, b, i)] });
        let x = as_multiplied(x);

        for (d, step) in ndarray::indices((directions, steps)) {
            let t = if d == 1 || self.direction == Direction::Reverse { steps - 1 - step } else { step };
            let gates = &self.gates[d * self.gates.len() / directions..];
            let part = |k: usize| k * size..(k + 1) * size;
            let previous = as_multiplied(hidden.slice(s![d..=d, .., ..]).to_owned());
            for b in (0..batch).filter(|&b| !is_past_the_end(t, b)) {
                let mut h = previous.slice(s![0, b, ..]).to_owned();
                let mut c = cell.slice(s![d, b, ..]).to_owned();
                let from_x = |k| w.slice(s![d, part(k), ..]).dot(&x.slice(s![t, b, ..])) + bias.slice(s![d, part(k)]);
                let from_h = |k, h: ArrayView1<f64>| {
                    r.slice(s![d, part(k), ..]).dot(&h) + bias.slice(s![d, part(k + rows / size)])
                };
                let sum = |k| from_x(k) + from_h(k, h.view());
                let limit = self.clip.unwrap_or(f64::INFINITY);
                let gate = |i: usize, x: Array1<f64>| x.mapv(|x| gates[i].apply(x.clamp(-limit, limit)));
                h = match self.cell {
                    Cell::Rnn => gate(0, sum(0)),
                    Cell::Gru { linear_before_reset } => {
                        let update = gate(0, sum(0));
                        let reset = gate(0, sum(1));
                        let recalled = if linear_before_reset {
                            reset * from_h(2, h.view())
                        } else {
                            from_h(2, (reset * &h).view())
                        };
                        (1.0 - &update) * gate(1, from_x(2) + recalled) + update * &h
                    }
                    Cell::Lstm { couple_gates, .. } => {
                        let peek = |k, c: &Array1<f64>| gate(0, sum(k) + c * &peepholes.slice(s![d, part(k)]));
                        let forget = if couple_gates { 1.0 - peek(0, &c) } else { peek(2, &c) };
                        c = forget * &c + peek(0, &c) * gate(1, sum(3));
                        peek(1, &c) * c.mapv(|c| gates[2].apply(c))
                    }
                };
                y.slice_mut(s![t, d, b, ..]).assign(&h);
                hidden.slice_mut(s![d, b, ..]).assign(&h);
                cell.slice_mut(s![d, b, ..]).assign(&c);
            }
        }
        for b in (0..batch).filter(|&b| lengths[b] == 0 && extras.lengths.is_some()) {
            hidden.slice_mut(s![.., b, ..]).fill(0.0);
            cell.slice_mut(s![.., b, ..]).fill(0.0);
        }

        let y = if self.batch_first { y.permuted_axes([2, 0, 1, 3]) } else { y };
        let mut outputs = vec![Tensor::from_array(input.dtype(), &y), Tensor::from_array(input.dtype(), &swap(hidden))];
        outputs.extend(matches!(self.cell, Cell::Lstm { .. }).then(|| Tensor::from_array(input.dtype(), &swap(cell))));
        Ok(outputs)
    }
}
