//! Reading a graph, running it on other kernels, rewriting it, and the source node that each of its nodes came from.

use unfuse::build::{Dim, einsum};
use unfuse::graph::{Atom, Op, Prim, Symbol, Unary};
use unfuse::{DType, Error, GradOptions, Program, Result, RunOptions, Tensor, Type, values};

use crate::common::{assert_close, floats, oddly_named, parse, reloaded, tensors};

#[test]
fn nodes_show_their_ops_operands_types_and_data() {
    let program = parse(
        "fn main(x: f32[n, 2]) {
           w: f32[2] = weight(values=[3, 4])
           normal = rms_norm(x, w)
           y = slice(normal, starts=[1, 0], shape=[2 * n - 3, 2])
           return y }",
    );
    let graph = program.graph();
    let [x, w, normal, y] = program.nodes() else { panic!("{program}") };
    assert_eq!([x, w, normal, y].map(|node| node.op_name()), ["input", "weight", "rms_norm", "slice"]);
    assert_eq!(w.tensor(), Some(&floats(&[3.0, 4.0])));
    assert_eq!(normal.args[0], graph.inputs()["x"]);
    assert!(normal.op.attributes().iter().map(|(name, _)| *name).eq(["axis", "epsilon"]));
    assert_eq!(graph.source(normal.origin).unwrap().name, "normal");
    assert_eq!(graph.outputs()["y"].index(), 3);

    let Some(Prim::Slice { starts, .. }) = y.prim() else { panic!("{program}") };
    assert_eq!(starts[0], 1);
    let [constant, linear] = &y.ty.shape[0].terms()[..] else { panic!("{program}") };
    assert_eq!([constant.coefficient, linear.coefficient], [-3, 2]);
    assert!(constant.factors.is_empty() && *linear.factors[0] == Atom::Symbol(Symbol::Size("n".into())));
    assert!(graph.guards().count() > 0);
}

/// A back end's value that holds no numbers.
#[derive(Clone, Debug, Default)]
struct Formula(String);

impl unfuse::graph::Readable for Formula {
    fn to_tensor(&self) -> Result<unfuse::Tensor> {
        Err(Error::new("a formula has no elements"))
    }
}

#[test]
fn interpret_gives_each_node_numbers_for_its_sizes() {
    let program = parse("fn main(x: f32[n]) { a = reshape(x, shape=[2, n / 2]) y, mean = layer_norm(a) return mean }");
    let describe = |size: usize| {
        program.interpret(&tensors([("x", floats(&vec![0.0; size]))]), |node, operands: &[Formula]| {
            let operands = operands.iter().map(|operand| &*operand.0).collect::<Vec<_>>().join(", ");
            Ok(node.types.iter().map(|ty| Formula(format!("{}({operands}): {ty}", node.op.name()))).collect())
        })
    };
    assert_eq!(describe(6).unwrap()["mean"].0, "layer_norm(reshape(const(): f32[6]): f32[2, 3]): f32[2, 1]");
    assert!(describe(5).is_err(), "a guard is checked before any kernel runs");
}

#[test]
fn interpret_draws_the_numbers_of_a_run() {
    let program = parse("fn main() { y = uniform(shape=[5]) return y }");
    let options = RunOptions { seed: Some(7), ..RunOptions::default() };
    let drawn = program.run_with(&tensors([]), options).unwrap();
    for program in [program.lower().unwrap(), program] {
        assert_eq!(program.interpret_with(&tensors([]), options, |node, x| node.evaluate(x)).unwrap(), drawn);
    }
}

#[test]
fn a_kernel_that_fails_is_named_by_its_source() {
    let program = parse("fn main(x: f32[2]) { gate = silu(x) y = neg(gate) return y }").lower().unwrap();
    let with_exp = |exp: fn() -> Result<Vec<Formula>>| {
        let inputs = tensors([("x", floats(&[0.0, 1.0]))]);
        program
            .interpret(&inputs, |node, _| if node.op.name() == "exp" { exp() } else { Ok(vec![Formula::default()]) })
            .unwrap_err()
    };
    insta::assert_snapshot!(with_exp(|| Err(Error::new("no exp"))), @r#"node "gate" (silu): no exp"#);
    insta::assert_snapshot!(with_exp(|| Ok(vec![])), @r#"node "gate" (silu): it gives 0 results of 1"#);
}

#[test]
fn a_rewrite_replaces_primitives_and_composites_and_keeps_their_sources() {
    let program = parse("fn main(x: f32[n]) { root = rsqrt(x) y = silu(root) return y }");
    let rewritten = program.rewrite(|node, args| {
        Ok(match &node.op {
            Op::Prim(Prim::Unary(Unary::Rsqrt)) => Some(values![args.get(0).pow(-0.5)]),
            Op::Call(_) => Some(values![args.get("x") / (1.0 + (-args.get("x")).exp())]),
            _ => None,
        })
    });
    let rewritten = rewritten.unwrap();
    assert!(["rsqrt", "silu"].iter().all(|op| !rewritten.op_counts().contains_key(op)), "{rewritten}");
    assert!(rewritten.to_string().contains("# from y (silu)"), "{rewritten}");
    let outputs = rewritten.run(&tensors([("x", floats(&[0.25]))])).unwrap();
    assert_close(&outputs["y"], &[2.0 / (1.0 + f64::exp(-2.0))], 1e-6);
}

#[test]
fn a_rewrite_to_another_type_is_refused() {
    let program = parse("fn main(x: f32[n]) { y = exp(x) return y }");
    let narrower = program.rewrite(|_, args| Ok(Some(values![args.get(0).cast(DType::F16)])));
    insta::assert_snapshot!(narrower.unwrap_err(), @r#"node "y" (exp): the rule for exp must give f32[n], but it gives f16[n]"#);
    let summed = program.rewrite(|_, args| Ok(Some(values![args.get(0).sum(&[0])])));
    assert!(summed.unwrap_err().to_string().ends_with("but it gives f32[]"));
    let twice = program.rewrite(|_, args| Ok(Some(values![args.get(0), args.get(0)])));
    assert!(twice.unwrap_err().to_string().ends_with("but it gives f32[n], f32[n]"));
}

/// The op, the source and the direction of each node that has operands which are not numbers.
fn sources(program: &Program) -> Vec<(&str, &str, &str, bool)> {
    let graph = program.graph();
    let named = program.nodes().iter().zip(program.value_names()).filter_map(|(node, name)| name.map(|_| node));
    let source = |node: &'_ unfuse::graph::Node| graph.source(node.origin).expect("it has a source");
    let computed = named.filter(|node| !node.args.is_empty());
    computed.map(|node| (node.op_name(), &*source(node).name, &*source(node).op, node.origin.backward)).collect()
}

#[test]
fn sources_survive_the_text_form() {
    let gradient = Program::load("examples/classifier.uf").unwrap().grad(&GradOptions::default()).unwrap();
    let lowered = gradient.lower().unwrap();
    assert!(sources(&lowered).contains(&("exp", "y", "log_softmax", false)));
    assert!(sources(&lowered).contains(&("sub", "y", "log_softmax", true)));
    for program in [lowered, oddly_named()] {
        assert_eq!(sources(&reloaded(&program, "saved.uf")), sources(&program));
    }
}

#[test]
fn a_heading_holds_until_the_next_or_a_blank_line() {
    let program = parse(
        "fn main(x: f32[2]) {
           # from \"block/act\" (Gelu)
           a = exp(x)
           # from here on, an ordinary comment
           b = sin(a)
           # gradient of fc (Gemm)
           c = cos(b)

           y = tanh(c)
           return y }",
    );
    let expected = [
        ("exp", "block/act", "Gelu", false),
        ("sin", "block/act", "Gelu", false),
        ("cos", "fc", "Gemm", true),
        ("tanh", "y", "tanh", false),
    ];
    assert_eq!(sources(&program), expected);
}

fn labelled(equation: &str, shapes: [&[usize]; 2]) -> Result<Program> {
    Program::build(|graph| {
        let input = |name, shape: &[usize]| graph.input(name, Type::new(DType::F64, shape));
        Ok(vec![("y", einsum(equation, [input("a", shapes[0]), input("b", shapes[1])]))])
    })
}

#[test]
fn a_labelled_product_is_one_dot_with_the_value_of_the_einsum_kernel() {
    let products: [(&str, [&[usize]; 2]); 6] = [
        ("ik,kj->ij", [&[2, 3], &[3, 4]]),
        ("ki,jk->ji", [&[3, 3], &[3, 3]]),
        ("ibk,kjb->jbi", [&[2, 3, 4], &[4, 5, 3]]),
        ("ij,ji->", [&[2, 3], &[3, 2]]),
        ("i,j->ij", [&[2], &[3]]),
        ("gmk,ngk...->ngm...", [&[2, 3, 4], &[2, 2, 4, 5, 2]]),
    ];
    for (equation, shapes) in products {
        let program = labelled(equation, shapes).unwrap();
        assert!(program.op_counts()["dot"] == 1 && program.op_counts().len() <= 2, "{program}");

        let counting =
            |shape: &[usize]| Tensor::new(shape, (1..).map(f64::from).take(shape.iter().product()).collect());
        let inputs = tensors([("a", counting(shapes[0])), ("b", counting(shapes[1]))]);
        let [a, b] = shapes;
        let composite =
            parse(&format!("fn main(a: f64{a:?}, b: f64{b:?}) {{ y = einsum(a, b, equation={equation:?}) return y }}"));
        let right = composite.run_with(&inputs, RunOptions { fused: true, ..RunOptions::default() }).unwrap();
        assert_eq!(program.run(&inputs).unwrap(), right, "{equation}");
    }
}

#[test]
fn a_labelled_product_takes_dynamic_sizes() {
    let program = Program::build(|graph| {
        let x = graph.input("x", Type::new(DType::F32, [Dim::named("n"), Dim::named("d")]));
        Ok(vec![("y", einsum("id,jd->ij", [x, x]))])
    });
    assert_eq!(program.unwrap().outputs()[0].1.to_string(), "f32[n, n]");
}

#[test]
fn labels_that_do_not_fit_are_refused() {
    for equation in ["ikl,kj->ij", "ik,kj->i", "ik,kj->ijl", "ii,ij->j", "ik,kj->ii", "ik"] {
        let error = labelled(equation, [&[3, 3], &[3, 3]]).unwrap_err();
        assert_eq!(error.to_string(), format!("f64[3, 3] and f64[3, 3] do not fit the product {equation}"));
    }
    assert!(labelled("ik,kj->ij", [&[2, 3], &[4, 2]]).is_err());
}
