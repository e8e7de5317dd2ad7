//! Stacks of recurrent layers, as `nn.LSTM`, `nn.GRU` and `nn.RNN` call them.

use super::super::site::call_all;
use super::creation::dropout;
use super::{Rule, Site};
use crate::decomp::sequence::recurrent::{Direction, GateFunction, Gru, Lstm, Rnn, in_our_gate_order};
use crate::error::{Result, ensure};
use crate::ir::{Expr, Values, concat, stack};

pub fn rule(name: &str) -> Option<Rule> {
    matches!(name, "lstm" | "gru" | "rnn_tanh" | "rnn_relu").then_some(layers)
}

fn layers<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    ensure!(!op.has("batch_sizes"), "packed sequences are not supported");
    let states: Vec<Expr> = op.get("hx")?;
    let parameters: Vec<Expr> = op.get("params")?;
    let count: i64 = op.get("num_layers")?;
    let (direction, directions) = if op.get("bidirectional")? { (Direction::Both, 2) } else { (Direction::Forward, 1) };
    let each = if op.get("has_biases")? { 4 } else { 2 };
    let is_plain = count > 0 && count.checked_mul((each * directions) as i64) == Some(parameters.len() as i64);
    ensure!(
        is_plain && states.len() == 1 + usize::from(op.name == "lstm"),
        "a projection of the state is not supported"
    );
    let ratio: f64 = op.get("dropout")?;
    let ratio = if op.get("train")? { ratio } else { 0.0 };
    let time = usize::from(op.get::<bool>("batch_first")?);
    let gates = match op.name {
        "lstm" => 4,
        "gru" => 3,
        _ => 1,
    };

    let mut x = op.x()?.move_axis(time, 0);
    let mut last_states = vec![Values::new(); states.len()];
    for (layer, parameters) in parameters.chunks(each * directions).enumerate() {
        let stacked = |position: usize| {
            stack(&parameters.chunks(each).map(|own| in_our_gate_order(own[position], gates)).collect::<Values>(), 0)
        };
        let bias = (each == 4).then(|| concat(&[stacked(2), stacked(3)], 1));
        let first = states.iter().map(|state| Some(state.narrow(0, layer * directions, directions)));
        let others: Vec<_> = [Some(stacked(0)), Some(stacked(1)), bias, None].into_iter().chain(first).collect();
        let input = if layer == 0 { x } else { dropout(x, ratio)?[0] };
        let results = match op.name {
            "lstm" => call_all(Lstm { direction, ..Default::default() }, input, &others),
            "gru" => call_all(Gru { direction, linear_before_reset: true, ..Default::default() }, input, &others),
            "rnn_relu" => call_all(
                Rnn { direction, gates: vec![GateFunction::Relu; directions], ..Default::default() },
                input,
                &others,
            ),
            _ => call_all(Rnn { direction, ..Default::default() }, input, &others),
        }?;
        x = results[0].move_axis(1, 2).merge_axes(2..4);
        last_states.iter_mut().zip(&results[1..]).for_each(|(all, &state)| all.push(state));
    }
    Ok([x.move_axis(0, time)].into_iter().chain(last_states.iter().map(|all| concat(all, 0))).collect())
}
