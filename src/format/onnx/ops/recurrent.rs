//! The recurrent layers.

use super::attributes::{Flag, Spelling, Spelt};
use super::node::Node;
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::sequence::recurrent::{Direction, GateFunction, Gru, Lstm, Rnn};
use crate::error::Result;
use crate::ir::{Attr, AttrValue, Expr, Values};
use crate::shape::Guard;

/// The gates' functions in either case, of which a direction has this many. Exporters list those of both directions.
struct Functions(usize);

impl Spelling<Vec<GateFunction>> for Functions {
    fn read(&self, n: &Node, name: &str) -> Result<Option<Vec<GateFunction>>> {
        let named = |name: String| {
            let known = GateFunction::ALL.iter().copied().find(|gate| gate.name().eq_ignore_ascii_case(&name));
            known.map_or_else(|| GateFunction::from_name(&name), Ok)
        };
        let directions = if n.get("direction")? == Some(Direction::Both) { 2 } else { 1 };
        n.list(name)?.into_iter().take(self.0 * directions).map(named).collect::<Result<_>>().map(Some)
    }

    fn write(&self, gates: &Vec<GateFunction>) -> Attr {
        gates.to_attr()
    }
}

/// The lists of the functions' two parameters. ONNX has an entry only for a function that takes one, and we for each.
const PARAMETERS: [&str; 2] = ["activation_alpha", "activation_beta"];

macro_rules! layers {
    ($($Op:ident $name:literal with $functions:literal { $($own:tt)* })*) => {
        attributes! {$(
            $Op {
                direction: "direction",
                batch_first: "layout" as Flag,
                clip: "clip",
                gates: "activations" as Functions($functions),
                $($own)*
            }
        )*}

        $(impl $Op {
            /// The layer of an ONNX node.
            pub(crate) fn from_node(n: &Node) -> Result<Self> {
                let layer = Self::read(n)?;
                Ok(Self { alphas: parameters(n, &layer.gates, 0)?, betas: parameters(n, &layer.gates, 1)?, ..layer })
            }
        })*

        pub fn declare(ops: &mut Table) {$(
            ops.op($name, |n| call(n, $Op::from_node(n)?, &n.inputs()))
            .writes(|layer: &$Op, call| write(layer, &layer.gates, [&layer.alphas, &layer.betas], call));
        )*}
    };
}

layers! {
    Gru "GRU" with 2 { linear_before_reset: "linear_before_reset" as Flag }
    Lstm "LSTM" with 3 { couple_gates: "input_forget" as Flag }
    Rnn "RNN" with 1 {}
}

fn parameters(n: &Node, gates: &[GateFunction], which: usize) -> Result<Vec<f64>> {
    let mut given = n.list(PARAMETERS[which])?.into_iter();
    Ok(gates.iter().map(|gate| gate.defaults()[which].map_or(0.0, |usual| given.next().unwrap_or(usual))).collect())
}

/// `hidden_size` only repeats the width of the recurrent weights.
pub fn call<'g>(n: &Node<'_, '_, 'g>, layer: impl Spelt, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
    if let Some(hidden) = n.get::<i64>("hidden_size")?
        && let Some(&Some(r)) = operands.get(2)
    {
        let cause = || format!("hidden_size is {hidden}, but the recurrent weights are {}", r.ty());
        n.builder.require(Guard::Equal(hidden.into(), r.dim(2)), cause)?;
    }
    n.call_on(layer, operands)
}

fn write<'g>(layer: &impl Spelt, gates: &[GateFunction], lists: [&[f64]; 2], call: KeptCall<'_, 'g>) -> Written<'g> {
    if layer.attributes().contains(&("quantized", Attr::Bool(true))) {
        return None;
    }
    let mut op = call.standard_of(layer).with("hidden_size", &call.args.get("r").dim(2).known()?);
    for (which, list) in lists.into_iter().enumerate() {
        let taken = (0..gates.len()).filter(|&position| gates[position].defaults()[which].is_some());
        let entries: Vec<f64> = taken.map(|position| list.get(position).copied().unwrap_or(0.0)).collect();
        op = op.with(PARAMETERS[which], &entries);
    }
    call.finish(op)
}
