//! Small tests of each primitive on each dtype, with the plain evaluator's results, for testing a back end.

use itertools::{Itertools, iproduct};

use super::Reference;
use crate::error::Result;
use crate::format::text::parse;
use crate::ir::{Binary, Bitwise, Compare, Graph, Prim, Reduce, Scan, Type, Unary};
use crate::tensor::{DType, Scalar, Tensor, Tensors};

/// One program, with what it must give.
pub struct Case {
    pub name: String,
    pub graph: Graph,
    pub inputs: Tensors,
    pub outputs: Tensors,
}

/// The values that the inputs of a case take.
#[derive(Clone, Copy)]
enum Values {
    /// Zeros, ones, halves, extremes, infinities and NaN. The first input changes fastest, so two meet in every pair.
    Edges,
    /// Small numbers, whose sums and products are exact in any order; with NaN and an infinity in the last rows.
    Tame,
}

/// A program over `T`, which stands for each dtype that it accepts.
struct Template {
    name: String,
    inputs: &'static str,
    body: String,
    values: Values,
}

fn templates() -> Vec<Template> {
    use Values::{Edges, Tame};
    let (one, two, block) = ("a: T[16]", "a: T[256], b: T[256]", "a: T[4, 3, 5]");
    let mut all = Vec::new();
    let mut add = |name: &str, inputs, body: &str, values| {
        all.push(Template { name: name.into(), inputs, body: body.into(), values });
    };
    add("const", "", "y: T[2, 2] = const(values=[0, 1, 1, 0])", Tame);
    add("iota", "a: T[n]", "y = iota(len=n)", Tame);
    add("dim", "a: T[n]", "y = dim(values=[n, 2 * n + 1, n / 2, min(n, 3)])", Tame);
    add("random", "", "y = random(dtype=T, shape=[3, 5], stream=2, seed=7)", Tame);
    Unary::ALL.iter().map(|op| op.name()).for_each(|op| add(op, one, &format!("y = {op}(a)"), Edges));
    Binary::ALL.iter().map(|op| op.name()).for_each(|op| add(op, two, &format!("y = {op}(a, b)"), Edges));
    for (prim, to) in iproduct!(["cast", "bitcast"], DType::ALL) {
        add(&format!("{prim}-to_{to}"), one, &format!("y = {prim}(a, to={to})"), Edges);
    }
    let kinds = Compare::ALL
        .iter()
        .map(|op| ("compare", op.name()))
        .chain(Bitwise::ALL.iter().map(|op| ("bitwise", op.name())));
    kinds.for_each(|(prim, op)| add(&format!("{prim}-{op}"), two, &format!("y = {prim}(a, b, op={op})"), Edges));
    add("select", "a: T[256], b: T[256], c: bool[256]", "y = select(c, a, b)", Edges);
    add("reshape", block, "y = reshape(a, shape=[2, 1, 30])", Edges);
    add("transpose", block, "y = transpose(a, axes=[2, 0, 1])", Edges);
    add("broadcast", "a: T[4, 1, 4]", "y = broadcast(a, shape=[4, 2, 3, 4], axes=[0, 2, 3])", Edges);
    add("slice", block, "y = slice(a, starts=[1, 0, 1], shape=[3, 2, 2], steps=[1, 2, 3])", Edges);
    add("slice-empty", block, "y = slice(a, starts=[4, 0, 0], shape=[0, 3, 5])", Edges);
    add("pad", "a: T[4, 4], b: T[]", "y = pad(a, b, low=[1, 0], high=[2, 1])", Tame);
    add("concat", "a: T[4, 4], b: T[4, 0], c: T[4, 2]", "y = concat(a, b, c, axis=1)", Edges);
    add("reverse", block, "y = reverse(a, axes=[0, 2])", Edges);
    let indices = "i: i64[4, 2] = const(values=[2, 0, 1, 1, 0, 2, 2, 2])";
    add("gather", block, &format!("{indices} y = gather(a, i, axis=1)"), Edges);
    add("gather-batch", block, &format!("{indices} y = gather(a, i, axis=2, batch=1)"), Edges);
    for op in Reduce::ALL.iter().map(|op| op.name()).chain(["none"]) {
        let scatter = format!("{indices} y = scatter(a, i, b, axis=1, batch=1, op={op})");
        add(&format!("scatter-{op}"), "a: T[4, 3, 5], b: T[4, 2, 5]", &scatter, Tame);
    }
    for op in Reduce::ALL.iter().map(|op| op.name()) {
        add(&format!("reduce-{op}"), block, &format!("y = reduce(a, op={op}, axes=[1])"), Tame);
        add(&format!("reduce-{op}_empty"), "a: T[2, 0]", &format!("y = reduce(a, op={op}, axes=[1])"), Tame);
    }
    add("mean", block, "y = mean(a, axes=[0, 1])", Tame);
    add("mean-empty", "a: T[2, 0]", "y = mean(a, axes=[1])", Tame);
    add("argmax", block, "y = argmax(a, axis=2)", Edges);
    for &op in Scan::ALL {
        let operands = if op == Scan::Linear { "a, a" } else { "a" };
        add(&format!("scan-{}", op.name()), block, &format!("y = scan({operands}, op={}, axis=1)", op.name()), Tame);
    }
    add("argsort", "a: T[2, 24]", "y = argsort(a, axis=1)", Edges);
    add("dot", "a: T[4, 3, 5], b: T[3, 2, 4]", "y = dot(a, b, batch=[[0], [2]], contract=[[1], [0]])", Tame);
    add("dot-empty", "a: T[2, 0], b: T[0, 3]", "y = dot(a, b, contract=[[1], [0]])", Tame);
    let window = "strides=[2, 1], dilations=[1, 2], pads=[1, 0], groups=2";
    add("conv-output", "a: T[1, 4, 6, 5], b: T[2, 2, 3, 2]", &format!("y = conv(a, b, size=[3, 3], {window})"), Tame);
    add(
        "conv-input",
        "a: T[1, 2, 3, 3], b: T[2, 2, 3, 2]",
        &format!("y = conv(a, b, role=input, size=[6, 5], {window})"),
        Tame,
    );
    add(
        "conv-filter",
        "a: T[1, 4, 6, 5], b: T[1, 2, 3, 3]",
        &format!("y = conv(a, b, role=filter, size=[3, 2], {window})"),
        Tame,
    );
    all
}

impl Template {
    fn primitive(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }

    /// The program on a dtype, if its primitive takes that dtype and has something to do.
    fn graph(&self, dtype: DType) -> Option<Graph> {
        let text = format!("fn main({}) {{ {} return y }}", self.inputs, self.body).replace('T', dtype.name());
        let graph = parse(&text).ok()?;
        graph[graph.outputs()[0]].prim().is_some_and(|prim| prim.accepts(dtype)).then_some(graph)
    }
}

/// The dtypes that a primitive takes, in at least one of its forms.
pub fn dtypes_of(primitive: &str) -> Vec<DType> {
    let templates = templates().into_iter().filter(|template| template.primitive() == primitive).collect_vec();
    DType::ALL.into_iter().filter(|&dtype| templates.iter().any(|template| template.graph(dtype).is_some())).collect()
}

/// The cases of one primitive, or of all.
pub fn cases(only: Option<&str>) -> Result<Vec<Case>> {
    let templates =
        templates().into_iter().filter(|template| only.is_none_or(|only| template.primitive() == only)).collect_vec();
    let programs = iproduct!(&templates, DType::ALL)
        .filter_map(|(template, dtype)| Some((template, dtype, template.graph(dtype)?)));
    let case = |(template, dtype, graph): (&Template, DType, Graph)| {
        let finite = matches!(graph[graph.outputs()[0]].prim(), Some(Prim::Conv(_)));
        let draw = |(position, (name, ty)): (usize, (&str, Type))| {
            (name.to_owned(), input(ty, position, template.values, finite))
        };
        let inputs: Tensors = graph.signature().into_iter().enumerate().map(draw).collect();
        let outputs =
            graph.outputs().keys().cloned().zip(Reference::default().run(&graph, &graph.arrange(&inputs)?)?).collect();
        Ok(Case { name: format!("{}-{dtype}", template.name), graph, inputs, outputs })
    };
    programs.map(case).collect()
}

fn edges(dtype: DType) -> [Scalar; 16] {
    if dtype.is_float() {
        let (inf, nan) = (f64::INFINITY, f64::NAN);
        return [0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 3.0, 1e-4, -1e-4, 0.999, 9.25, -300.0, inf, -inf, nan]
            .map(Scalar::Float);
    }
    let (low, high, bits) = (i128::from(dtype.lowest()), i128::from(dtype.highest()), 8 * dtype.size() as i128);
    [0, 1, -1, 2, -2, 3, 0, 7, -7, 100, bits - 1, bits, low, low + 1, high - 1, high].map(Scalar::Int)
}

/// Padding that a back end stores meets an infinity as `0 * inf`, so a convolution's inputs stay `finite`.
fn input(ty: Type, position: usize, values: Values, finite: bool) -> Tensor {
    let shape = ty.shape.known().unwrap_or(vec![5]);
    let numel = shape.iter().product::<usize>();
    let element = |index: usize| match values {
        Values::Edges => edges(ty.dtype)[if position == 1 { index / 16 } else { index + position * index / 7 } % 16],
        Values::Tame if ty.dtype.is_float() && !finite && numel > 32 && index + 1 == numel => Scalar::Float(f64::NAN),
        Values::Tame if ty.dtype.is_float() && !finite && numel > 32 && index + 8 == numel => {
            Scalar::Float(f64::INFINITY)
        }
        Values::Tame => {
            Scalar::Int(((index * index + 3 * position + 1) % 7) as i128 - if ty.dtype.is_unsigned() { 0 } else { 2 })
        }
    };
    Tensor::from_scalars(ty.dtype, &shape, (0..numel).map(element))
}
