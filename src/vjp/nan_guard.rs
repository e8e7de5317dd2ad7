//! Gradients through a `select` that discards NaN, as in `select(isnan(y), 0, y)`.
//!
//! A discarded element has the cotangent 0 and the slope NaN, and must pass on 0. So from such a guard back to the
//! nearest products, a cotangent of 0 beats a slope of NaN.

use crate::decomp::reduction::softmax::Softmax;
use crate::ir::{Binary, Bitwise, Compare, Expr, Graph, Node, Op, Prim, Reduce, Unary, Value, select};

/// How many logical ops are looked through, between a test for NaN and its `select`.
const MAX_LOGIC_DEPTH: usize = 3;

/// The branch whose NaNs a node discards. A softmax counts under any condition: a mask can make it NaN.
pub fn guarded_operand(graph: &Graph, node: &Node) -> Option<Value> {
    let (Some(Prim::Select), &[condition, then, otherwise]) = (node.prim(), &node.args[..]) else { return None };
    let is_guarded = |&(branch, discarded_if): &(Value, bool)| {
        is_softmax(&graph[branch]) || value_at_nan(graph, condition, branch, MAX_LOGIC_DEPTH) == Some(discarded_if)
    };
    [(then, false), (otherwise, true)].into_iter().find(is_guarded).map(|(branch, _)| branch)
}

/// What a condition's test of `x` for NaN gives where `x` is NaN.
fn value_at_nan(graph: &Graph, condition: Value, x: Value, depth: usize) -> Option<bool> {
    let node = &graph[condition];
    let inner = || node.args.iter().find_map(|&arg| value_at_nan(graph, arg, x, depth.checked_sub(1)?));
    match node.prim()? {
        Prim::Compare(op) if node.args[..] == [x, x] => Some(*op == Compare::Ne),
        Prim::Unary(Unary::Not) => inner().map(|holds| !holds),
        Prim::Bitwise(Bitwise::And | Bitwise::Or) => inner(),
        _ => None,
    }
}

fn is_softmax(node: &Node) -> bool {
    matches!(&node.op, Op::Call(call) if call.op.downcast::<Softmax>().is_some())
}

/// Whether a call's own gradient reads only its result, so that clearing that of NaN is enough. This is how PyTorch
/// exports every masked attention, and it costs no node there.
pub fn needs_only_a_clear_result(node: &Node) -> bool {
    is_softmax(node) && !node.ty.dtype.is_half()
}

pub fn cleared(y: Expr) -> Expr {
    select(y.is_nan(), 0.0, y)
}

/// Whether a guard on a node's result also covers its operands.
pub fn reaches_operands(node: &Node) -> bool {
    match &node.op {
        Op::Prim(prim) => !matches!(prim, Prim::Dot(_) | Prim::Conv(_)),
        Op::Call(_) => !needs_only_a_clear_result(node),
        Op::Input | Op::Weight(_) | Op::If(_) | Op::Loop(_) | Op::Size(_) | Op::Result(_) => true,
    }
}

/// For each value, whether a guard covers it. Any call without a gradient of its own is taken to hold a product.
/// Those in `from_outside` are covered by a guard around the graph.
pub fn covered(graph: &Graph, from_outside: &[Value]) -> Vec<bool> {
    let mut covered = vec![false; graph.nodes().len()];
    from_outside.iter().for_each(|value| covered[value.index()] = true);
    for (value, node) in graph.iter().rev() {
        let is_derived = matches!(&node.op, Op::Call(call) if call.op.gradient().is_none());
        if covered[value.index()] && reaches_operands(node) && !is_derived {
            node.args.iter().for_each(|arg| covered[arg.index()] = true);
        }
        guarded_operand(graph, node).into_iter().for_each(|branch| covered[branch.index()] = true);
    }
    covered
}

/// What a covered primitive passes on, given its cotangent `dy` and what its rule made of that.
pub fn passed_on<'g>(prim: &Prim, dy: Expr<'g>, dx: Expr<'g>) -> Expr<'g> {
    let dy = match prim {
        Prim::Unary(Unary::Neg) | Prim::Binary(Binary::Add | Binary::Sub) => return dx,
        Prim::Unary(_) | Prim::Binary(_) => dy,
        Prim::Reduce { op: Reduce::Prod | Reduce::Max | Reduce::Min, axes } => dy.spread(dx.shape(), axes),
        _ => return dx,
    };
    select(dy.eq(0.0) & dx.is_nan(), 0.0, dx)
}
