//! `rnn`: a stack of recurrent layers, each one composite.

use itertools::Itertools;

use super::{Rule, Site};
use crate::decomp::random::Dropout;
use crate::decomp::sequence::recurrent::{Direction, GateFunction, Gru, Lstm, Rnn, in_our_gate_order};
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Values, concat, select, stack};
use crate::shape::Dim;

pub fn rule(name: &str) -> Option<Rule> {
    (name == "rnn").then_some(stacked)
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain(GateFunction),
    Gru,
    Lstm,
}

impl Cell {
    fn of(op: &Site) -> Result<Self> {
        Ok(match op.attr::<String>("mode")?.as_str() {
            "RNN_TANH" => Self::Plain(GateFunction::Tanh),
            "RNN_RELU" => Self::Plain(GateFunction::Relu),
            "GRU" => Self::Gru,
            "LSTM" => Self::Lstm,
            other => bail!("mode must be LSTM, GRU, RNN_TANH or RNN_RELU, but it is {other:?}"),
        })
    }

    fn gates(self) -> usize {
        match self {
            Self::Plain(_) => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn call<'g>(self, op: &Site<'_, 'g>, directions: usize, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        let direction = if directions == 2 { Direction::Both } else { Direction::Forward };
        match self {
            Self::Plain(gate) => op.apply(Rnn { direction, gates: vec![gate; directions], ..Rnn::default() }, operands),
            Self::Gru => op.apply(Gru { direction, linear_before_reset: true, ..Gru::default() }, operands),
            Self::Lstm => op.apply(Lstm { direction, ..Lstm::default() }, operands),
        }
    }
}

/// The operands are `x[steps, batch, features]`, the first states, the weights, the lengths and the state of cuDNN's
/// dropout. The weights are a pair of matrices for each layer and direction, and then a pair of biases for each.
fn stacked<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    // The weights' shapes repeat them.
    op.overwriting(4).ignore(&["input_size", "hidden_size"]);
    let cell = Cell::of(op)?;
    let layers: usize = op.attr("num_layers")?;
    let directions = 1 + usize::from(op.attr::<bool>("is_bidirec")?);
    let [firsts, weights] = [op.list(1)?, op.list(2)?];
    let states = 1 + usize::from(cell == Cell::Lstm);
    ensure!(firsts.len() == states, "it needs {states} first states, but has {}", firsts.len());
    let has_all = layers.checked_mul(4 * directions) == Some(weights.len());
    ensure!(has_all, "it needs 4 weights for each layer and direction, but has {} in all", weights.len());
    let (matrices, biases) = weights.split_at(weights.len() / 2);
    let lengths = op.optional(3)?;
    let dropout = between_layers(op)?;

    let mut x = op.input(0)?;
    let mut lasts = vec![Vec::new(); states];
    for layer in 0..layers {
        let both_ways = |pairs: &[Expr<'g>], which: usize| {
            let own = pairs.chunks(2).skip(layer * directions).take(directions);
            stack(&own.map(|pair| in_our_gate_order(pair[which], cell.gates())).collect_vec(), 0)
        };
        let own_part = |first: &Expr<'g>| {
            let whole = first.shape().get(1..).map(|rest| [&[Dim::from(layers * directions)], rest].concat());
            first.assume_shape(whole.unwrap_or_default().into()).narrow(0, layer * directions, directions)
        };
        let starts = firsts.iter().map(own_part).collect_vec();
        let input = if layer == 0 { x } else { dropout(x) };
        let bias = concat(&[both_ways(biases, 0), both_ways(biases, 1)], 1);
        let mut operands = [input, both_ways(matrices, 0), both_ways(matrices, 1), bias].map(Some).to_vec();
        operands.push(lengths);
        operands.extend(starts.iter().copied().map(Some));

        let results = cell.call(op, directions, &operands)?;
        x = results[0].move_axis(1, 2).merge_axes(2..4);
        for ((lasts, &last), start) in lasts.iter_mut().zip(&results[1..]).zip(starts) {
            // A sequence of no steps keeps its first state.
            lasts.push(lengths.map_or(last, |lengths| select(lengths.gt(0).unsqueeze(&[1]), last, start)));
        }
    }
    let dropout_state = op.builder.scalar(x.dtype(), 0);
    Ok([x, dropout_state].into_iter().chain(lasts.iter().map(|layers| concat(layers, 0))).collect())
}

/// What a layer's output passes through before the next layer reads it.
fn between_layers<'g>(op: &Site<'_, 'g>) -> Result<impl Fn(Expr<'g>) -> Expr<'g>> {
    let ratio: f64 = op.attr("dropout_prob")?;
    let drops = !op.attr::<bool>("is_test")? && ratio != 0.0;
    let seed = super::creation::seed(op)?;
    Ok(move |x: Expr<'g>| match drops {
        true => {
            let ratio = x.builder().scalar(x.dtype().widened(), ratio);
            x.call_with(Dropout { stream: x.builder().fresh_stream(), seed }, &[Some(ratio)])
        }
        false => x,
    })
}
