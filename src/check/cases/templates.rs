//! The programs of the cases. Each is one primitive, over a dtype `T`.
//!
//! They vary what a back end might take for granted: axes, ranks, batches, groups, and sizes of 0, 1, 17 and 65, which no
//! vector or tile divides.

use itertools::iproduct;

use super::fill::Fill::{self, Edges, Large, NearOne, Plain, Special, Wide};
use crate::format::text::parse;
use crate::ir::{Binary, Bitwise, Compare, Graph, Reduce, Scan, Unary};
use crate::tensor::DType;

pub struct Template {
    /// The primitive, then its variant after a `-`.
    pub name: String,
    inputs: String,
    statement: String,
    pub fill: Fill,
}

impl Template {
    pub fn primitive(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }

    /// The program on a dtype, if its primitive takes that dtype and has something to do.
    pub fn graph(&self, dtype: DType) -> Option<Graph> {
        let text = format!("fn main({}) {{ {} return y }}", self.inputs, self.statement).replace('T', dtype.name());
        let graph = parse(&text).ok()?;
        let prim = graph[graph.outputs()[0]].prim()?;
        (prim.name() == self.primitive() && prim.accepts(dtype)).then_some(graph)
    }
}

#[derive(Default)]
struct Templates(Vec<Template>);

pub fn templates() -> Vec<Template> {
    let mut all = Templates::default();
    all.sources();
    all.elementwise();
    all.layout();
    all.indexing();
    all.along_axes();
    all.dots();
    all.convolutions();
    all.0
}

impl Templates {
    /// `name` is the primitive and perhaps its op, and `form` tells its cases apart.
    fn add(&mut self, name: &str, form: &str, inputs: &str, call: &str, fill: Fill) {
        let joint = if name.contains('-') { "_" } else { "-" };
        let name = if form.is_empty() { name.to_owned() } else { format!("{name}{joint}{form}") };
        let statement = if call.starts_with('y') { call.to_owned() } else { format!("y = {call}") };
        self.0.push(Template { name, inputs: inputs.into(), statement, fill });
    }

    fn sources(&mut self) {
        self.add("const", "", "", "y: T[2, 2] = const(values=[0, 1, 1, 0])", Plain);
        self.add("const", "inexact", "", "y: T[3] = const(values=[0.1, -inf, 1234.5678])", Plain);
        self.add("iota", "", "a: T[n]", "iota(len=n)", Plain);
        self.add("dim", "", "a: T[n]", "dim(values=[n, 2 * n + 1, n / 2, min(n, 3)])", Plain);
        self.add("dim", "scalar", "a: T[n]", "dim(value=3 - n)", Plain);
        self.add("dim", "matrix", "a: T[n]", "dim(values=[n, 1, n % 5, 0], shape=[2, 2])", Plain);
        self.add("random", "", "", "random(dtype=T, shape=[3, 5], stream=2, seed=7)", Plain);
        self.add("random", "long", "", "random(dtype=T, shape=[65], stream=0, seed=18446744073709551557)", Plain);
    }

    fn elementwise(&mut self) {
        let plain = |name: &str, operands: &str| (name.to_owned(), format!("{name}({operands})"));
        let with_op = |name: &str, op: &str| (format!("{name}-{op}"), format!("{name}(a, b, op={op})"));
        let casts = iproduct!(["cast", "bitcast"], DType::ALL);
        let casts = casts.map(|(name, to)| (format!("{name}-to_{to}"), format!("{name}(a, to={to})")));
        for (name, call) in Unary::ALL.iter().map(|op| plain(op.name(), "a")).chain(casts) {
            self.add(&name, "", "a: T[16]", &call, Edges);
            self.add(&name, "wide", "a: T[3, 1, 65]", &call, Wide);
        }
        let arithmetic = Binary::ALL.iter().map(|op| plain(op.name(), "a, b"));
        let comparisons = Compare::ALL.iter().map(|op| with_op("compare", op.name()));
        for (name, call) in
            arithmetic.chain(comparisons).chain(Bitwise::ALL.iter().map(|op| with_op("bitwise", op.name())))
        {
            self.add(&name, "", "a: T[256], b: T[256]", &call, Edges);
            self.add(&name, "wide", "a: T[3, 1, 65], b: T[3, 1, 65]", &call, Wide);
        }
        self.add("mul", "scalar", "a: T[], b: T[]", "mul(a, b)", Plain);
        self.add("select", "", "c: bool[256], a: T[256], b: T[256]", "select(c, a, b)", Edges);
        self.add("select", "wide", "c: bool[3, 17], a: T[3, 17], b: T[3, 17]", "select(c, a, b)", Wide);
    }

    fn layout(&mut self) {
        for (name, form, inputs, call) in [
            ("reshape", "", "a: T[4, 3, 5]", "reshape(a, shape=[2, 1, 30])"),
            ("reshape", "scalar", "a: T[1, 1]", "reshape(a, shape=[])"),
            ("transpose", "", "a: T[4, 3, 5]", "transpose(a, axes=[2, 0, 1])"),
            ("transpose", "matrix", "a: T[17, 65]", "transpose(a, axes=[1, 0])"),
            ("transpose", "rank5", "a: T[2, 2, 1, 2, 3]", "transpose(a, axes=[1, 3, 4, 0, 2])"),
            ("broadcast", "", "a: T[4, 1, 4]", "broadcast(a, shape=[4, 2, 3, 4], axes=[0, 2, 3])"),
            ("broadcast", "leading", "a: T[17]", "broadcast(a, shape=[17, 17], axes=[0])"),
            ("broadcast", "scalar", "a: T[]", "broadcast(a, shape=[2, 3])"),
            ("slice", "", "a: T[4, 3, 5]", "slice(a, starts=[1, 0, 1], shape=[3, 2, 2], steps=[1, 2, 3])"),
            ("slice", "vector", "a: T[65]", "slice(a, starts=[7], shape=[17])"),
            (
                "slice",
                "rank5",
                "a: T[5, 1, 2, 3, 2]",
                "slice(a, starts=[1, 0, 1, 1, 0], shape=[2, 1, 1, 2, 2], steps=[3, 1, 1, 1, 1])",
            ),
            ("slice", "empty", "a: T[4, 3, 5]", "slice(a, starts=[4, 0, 0], shape=[0, 3, 5])"),
            ("pad", "", "a: T[4, 4], b: T[]", "pad(a, b, low=[1, 0], high=[2, 1])"),
            ("pad", "rank4", "a: T[2, 1, 3, 17], b: T[]", "pad(a, b, low=[1, 2, 0, 3], high=[0, 1, 2, 0])"),
            ("pad", "empty", "a: T[0], b: T[]", "pad(a, b, low=[2], high=[1])"),
            ("concat", "", "a: T[4, 4], b: T[4, 0], c: T[4, 2]", "concat(a, b, c, axis=1)"),
            ("concat", "first", "a: T[1, 2, 17], b: T[3, 2, 17]", "concat(a, b, axis=0)"),
            (
                "concat",
                "many",
                "a: T[2, 2, 1, 3], b: T[2, 2, 2, 3], c: T[2, 2, 1, 3], d: T[2, 2, 3, 3], e: T[2, 2, 1, 3]",
                "concat(a, b, c, d, e, axis=2)",
            ),
            ("reverse", "", "a: T[4, 3, 5]", "reverse(a, axes=[0, 2])"),
            ("reverse", "inner", "a: T[2, 17, 1, 3]", "reverse(a, axes=[1])"),
        ] {
            self.add(name, form, inputs, call, if form.is_empty() { Special } else { Wide });
        }
    }

    fn indexing(&mut self) {
        // x, the indices, what is read or written, and where.
        let forms = [
            ("", "4, 3, 5", "4, 2", "4, 4, 2, 5", "axis=1"),
            ("batch", "4, 3, 5", "4, 2", "4, 3, 2", "axis=2, batch=1"),
            ("rows", "17, 3", "65", "65, 3", "axis=0"),
            ("batches", "2, 2, 3, 2", "2, 2, 5", "2, 2, 5, 2", "axis=2, batch=2"),
            ("scalar", "2, 17", "", "2", "axis=1"),
            ("empty", "3, 2", "0", "0, 2", "axis=0"),
        ];
        for (form, x, indices, updates, place) in forms {
            let operands = format!("a: T[{x}], i: i64[{indices}]");
            self.add("gather", form, &operands, &format!("gather(a, i, {place})"), Special);
            for op in Reduce::ALL.iter().map(|op| op.name()).chain(["none"]) {
                let call = format!("scatter(a, i, b, {place}, op={op})");
                let fill = if op == "prod" { NearOne } else { Special };
                self.add(&format!("scatter-{op}"), form, &format!("{operands}, b: T[{updates}]"), &call, fill);
            }
        }
    }

    fn along_axes(&mut self) {
        let reductions =
            Reduce::ALL.iter().map(|op| (format!("reduce-{}", op.name()), format!("reduce(a, op={}", op.name())));
        for (name, call) in reductions.chain([("mean".into(), "mean(a".into())]) {
            for (form, sizes, axes, fill) in [
                ("", "4, 3, 5", "1", Special),
                ("apart", "3, 2, 1, 5", "0, 3", Plain),
                ("last", "17, 65", "1", NearOne),
                ("all", "17, 65", "0, 1", if name.ends_with("prod") { Edges } else { NearOne }),
                ("first", "65, 1, 17", "0, 1", NearOne),
                ("empty", "2, 0", "1", Plain),
            ] {
                self.add(&name, form, &format!("a: T[{sizes}]"), &format!("{call}, axes=[{axes}])"), fill);
            }
        }
        for op in Scan::ALL.iter().map(|op| op.name()) {
            let long = if op == "logsumexp" { Large } else { NearOne };
            for (form, sizes, axis, fill) in
                [("", "4, 3, 5", 1, Special), ("first", "17, 2", 0, Plain), ("last", "2, 1, 3, 65", 3, long)]
            {
                let (inputs, operands) = match op {
                    "linear" => (format!("a: T[{sizes}], b: T[{sizes}]"), "a, b"),
                    _ => (format!("a: T[{sizes}]"), "a"),
                };
                self.add(
                    &format!("scan-{op}"),
                    form,
                    &inputs,
                    &format!("scan({operands}, op={op}, axis={axis})"),
                    fill,
                );
            }
        }
        for name in ["argmax", "argsort"] {
            for (form, sizes, axis, fill) in [
                ("", "4, 3, 5", 2, Edges),
                ("ties", "2, 65", 1, Edges),
                ("first", "17, 3", 0, Wide),
                ("inner", "2, 65, 1, 3", 1, Plain),
            ] {
                self.add(name, form, &format!("a: T[{sizes}]"), &format!("{name}(a, axis={axis})"), fill);
            }
        }
    }

    fn dots(&mut self) {
        for (form, a, b, axes, fill) in [
            ("", "4, 3, 5", "3, 2, 4", "batch=[[0], [2]], contract=[[1], [0]]", Special),
            ("matrices", "17, 65", "65, 17", "contract=[[1], [0]]", Plain),
            ("transposed", "17, 17", "17, 17", "contract=[[0], [1]]", Plain),
            ("batches", "2, 2, 3, 17", "2, 2, 5, 17", "batch=[[1, 0], [0, 1]], contract=[[3], [3]]", Plain),
            ("pairs", "3, 2, 3, 1", "3, 4, 3, 2", "contract=[[0, 2], [2, 0]]", Plain),
            ("outer", "2, 3", "2, 4", "batch=[[0], [0]], contract=[[], []]", Plain),
            ("long", "4097", "4097", "contract=[[0], [0]]", NearOne),
            ("empty", "2, 0", "0, 3", "contract=[[1], [0]]", Plain),
        ] {
            self.add("dot", form, &format!("a: T[{a}], b: T[{b}]"), &format!("dot(a, b, {axes})"), fill);
        }
        for (form, b) in [("wide_signed", "i8"), ("wide_unsigned", "u8")] {
            let inputs = format!("a: T[17, 65], b: {b}[65, 17]");
            self.add("dot", form, &inputs, "dot(a, b, contract=[[1], [0]], wide=true)", Special);
        }
    }

    /// Operands are finite: padding that a back end stores would meet an infinity as `0 * inf`.
    fn convolutions(&mut self) {
        for (form, x, w, y, window) in [
            ("", "1, 4; 6, 5", "2, 2; 3, 2", "1, 2; 3, 3", "strides=[2, 1], dilations=[1, 2], pads=[1, 0], groups=2"),
            ("same", "2, 17; 5, 5", "3, 17; 3, 3", "2, 3; 5, 5", "pads=[1, 1]"),
            ("1d", "2, 3; 65", "6, 1; 4", "2, 6; 21", "strides=[3], dilations=[2], pads=[2], groups=3"),
            ("3d", "2, 2; 4, 3, 5", "3, 2; 2, 1, 3", "2, 3; 2, 3, 5", "strides=[2, 1, 1], pads=[0, 0, 2]"),
            ("cropped", "1, 2; 9", "2, 2; 2", "1, 2; 3", "strides=[2], pads=[-1]"),
        ] {
            for (role, a, b, result) in [("output", x, w, y), ("input", y, w, x), ("filter", x, y, w)] {
                let size = result.split("; ").last().unwrap_or_default();
                let inputs = format!("a: T[{a}], b: T[{b}]").replace(';', ",");
                let call = format!("conv(a, b, role={role}, size=[{size}], {window})");
                self.add(&format!("conv-{role}"), form, &inputs, &call, Plain);
            }
        }
    }
}
