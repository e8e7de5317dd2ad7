//! Compares every back end and vector width of this machine with the plain evaluator.

mod accuracy;
mod elementwise;
mod graphs;
mod padding;
mod products;

use std::sync::Arc;

use fastrand::Rng;
use pulp::Arch;

use super::{Backend, Executable};
use crate::ir::{Builder, Expr, Graph, Node, Op, Prim, Type, Unary, Value, eval};
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};

const SEED: u64 = 7;

fn backends() -> Vec<Backend> {
    let widths = [
        Some(Arch::new()),
        Some(Arch::Scalar),
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().map(Arch::V3),
    ];
    widths.into_iter().flatten().flat_map(|arch| [true, false].map(|jit| Backend { arch, jit })).collect()
}

/// A graph, and tensors for its inputs.
struct Case {
    graph: Arc<Graph>,
    inputs: Vec<Tensor>,
}

impl Case {
    fn new<'g>(builder: &'g Builder, inputs: Vec<Tensor>, outputs: &[Expr<'g>]) -> Self {
        let named = outputs.iter().enumerate().map(|(position, &output)| (format!("y{position}"), output));
        Self { graph: Arc::new(builder.finish(named).unwrap()), inputs }
    }

    /// The graph that a function makes of these inputs.
    fn of(inputs: &[Tensor], f: impl for<'g> Fn(&[Expr<'g>]) -> Vec<Expr<'g>>) -> Self {
        let builder = Builder::new();
        let declare = |(position, input)| builder.input(format!("x{position}"), Type::of(input));
        Self::new(&builder, inputs.into(), &f(&inputs.iter().enumerate().map(declare).collect::<Vec<_>>()))
    }

    fn expected(&self) -> Vec<Tensor> {
        let mut values = Vec::<Tensor>::new();
        let mut inputs = self.inputs.iter();
        for node in self.graph.nodes() {
            let args: Vec<_> = node.args.iter().map(|arg| values[arg.index()].clone()).collect();
            values.push(match node.op.clone() {
                Op::Prim(Prim::Random { dtype, shape, stream, .. }) => {
                    eval(&Prim::Random { dtype, shape, stream, seed: Some(SEED) }, &[], node.ty).unwrap()
                }
                Op::Prim(prim) => eval(&prim, &args, node.ty).unwrap(),
                _ => node.tensor().or_else(|| inputs.next()).unwrap().clone(),
            });
        }
        self.graph.outputs().values().map(|output| values[output.index()].clone()).collect()
    }

    fn listing(&self) -> String {
        let line = |(value, node): (Value, &Node)| format!("{value:?}: {} = {:?} {:?}\n", node.ty, node.op, node.args);
        self.graph.iter().map(line).collect()
    }

    /// Runs twice, so that the second run finds its buffers dirty.
    fn run(&self, backend: Backend) -> Vec<Tensor> {
        let executable = Executable::on(self.graph.clone(), backend);
        let alone: Vec<_> =
            executable.run(&self.inputs, SEED, Some(1)).unwrap().iter().map(|y| y.bytes().to_vec()).collect();
        let shared = executable.run(&self.inputs, SEED, None).unwrap();
        assert!(
            shared.iter().map(|y| &y.bytes()[..]).eq(&alone),
            "the threads change the results of\n{}",
            self.listing()
        );
        shared
    }

    /// Floats may be so many units in the last place off.
    fn check_on(&self, backends: &[Backend], ulps: f64) {
        let expected = self.expected();
        for &backend in backends {
            for (output, (actual, expected)) in self.run(backend).iter().zip(&expected).enumerate() {
                assert_eq!(Type::of(actual), Type::of(expected));
                if actual == expected {
                    continue;
                }
                for (index, (a, b)) in actual.scalars().zip(expected.scalars()).enumerate() {
                    let (x, y) = (a.to_f64(), b.to_f64());
                    let is_near =
                        actual.dtype().is_float() && (x - y).abs() <= ulps * ulp(y, actual.dtype()) && y.is_finite();
                    let operands = || self.inputs.iter().map(|input| (index < input.numel()).then(|| input.get(index)));
                    assert!(
                        a == b || is_near || x.is_nan() && y.is_nan(),
                        "y{output}[{index}] is {a:?} and not {b:?} on {backend:?}, from {:?} in\n{}",
                        operands().collect::<Vec<_>>(),
                        self.listing()
                    );
                }
            }
        }
    }
}

fn ulp(value: f64, dtype: DType) -> f64 {
    let (digits, least) = match dtype {
        DType::F16 => (10, -14),
        DType::BF16 => (7, -126),
        DType::F32 => (23, -126),
        _ => (52, -1022),
    };
    libm::ldexp(1.0, libm::ilogb(value).clamp(least, 1023) - digits)
}

fn noise(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(|_: usize| rng.f32()).collect())
}

#[test]
fn totals_over_many_tasks_are_the_same_on_any_threads() {
    let rng = &mut Rng::with_seed(SEED);
    let case = Case::of(&[noise(rng, &[1001, 333]), noise(rng, &[333, 70])], |x| {
        let centred = x[0] - x[0].mean(&[1]).spread(x[0].shape(), &[1]);
        vec![centred.square().sum(&[0]), x[0].sum(&[0, 1]), x[0].dot(x[1], [&[], &[]], [&[1], &[0]])]
    });
    case.check_on(&backends()[..1], 32.0);
}

#[test]
fn streamed_rows_of_odd_length_are_whole() {
    let rows = 8191;
    let len = 771;
    let x = Tensor::new(&[rows, len], (0..rows * len).map(|index| (index % 251) as f32).collect());
    let case = Case::of(&[x], |x| vec![x[0] - x[0].max(&[1]).spread(x[0].shape(), &[1])]);
    for backend in backends().into_iter().filter(|backend| !matches!(backend.arch, Arch::Scalar)) {
        let y = case.run(backend).remove(0);
        assert!(y.as_slice::<f32>().iter().enumerate().all(|(index, &y)| y == (index % 251) as f32 - 250.0));
    }
}

#[test]
fn temporaries_may_live_in_a_later_output() {
    let rng = &mut Rng::with_seed(SEED);
    let case = Case::of(&[noise(rng, &[48, 48])], |x| {
        let square = |x| Expr::dot(x, x, [&[], &[]], [&[1], &[0]]);
        let early = square(x[0].lt(0.1).cast(DType::F32));
        let late = square(early);
        vec![early, (late + early).broadcast_to([60, 48, 48])]
    });
    case.check_on(&backends()[..1], 0.0);
}

#[test]
fn a_plan_too_large_for_memory_is_an_error() {
    let case = Case::of(&[Tensor::scalar(1.0f64)], |x| vec![x[0].broadcast_to([1 << 20, 1 << 20])]);
    let error = Executable::new(case.graph).run(&case.inputs, SEED, None).unwrap_err();
    assert_eq!(error.to_string(), "there is not enough memory: the run needs 8192.0 GiB");
}

#[test]
fn many_slabs_may_each_give_a_few_elements() {
    const ROWS: usize = 7001;
    let x = Tensor::new(&[ROWS, 2, 5], (0..10 * ROWS as i32).collect());
    for picks in [1, 3, 33] {
        let indices = Tensor::new(&[ROWS, picks], (0..(ROWS * picks) as i64).map(|at| at % 7 % 5).collect());
        let case = Case::of(&[x.clone(), indices], |x| {
            vec![x[0].gather(x[1], 2, 1), x[0].at(1, 0).gather(x[1], 1, 1), x[0].gather(x[1].at(0, 1), 2, 0)]
        });
        case.check_on(&backends()[..1], 0.0);
    }
}

#[test]
fn a_few_rows_may_each_give_many_elements() {
    let x = Tensor::new(&[2, 17, 30], (0..2 * 17 * 30).collect());
    let indices = Tensor::new(&[2, 45], (0..90i64).map(|at| at * 7 % 30).collect());
    Case::of(&[x, indices], |x| vec![-x[0], (-x[0]).gather(x[1], 2, 1), x[0].at(0, 1).gather(x[1], 1, 0)])
        .check_on(&backends()[..1], 0.0);
}

#[test]
fn an_index_out_of_range_is_an_error() {
    for (columns, index) in [(2, 3), (2, -1), (0, 3), (2, i64::MIN)] {
        let inputs = [Tensor::new(&[3, columns], vec![1.0f32; 3 * columns]), Tensor::new(&[2], vec![0, index])];
        let gather = Case::of(&inputs, |x| vec![x[0].gather(x[1], 0, 0)]);
        let scatter = Case::of(&inputs, |x| vec![x[0].scatter(x[1], x[0].narrow(0, 0, 2), 0, 0, None)]);
        for case in [gather, scatter] {
            let error = Executable::new(case.graph).run(&inputs, SEED, None).unwrap_err();
            assert_eq!(error.to_string(), format!("the index {index} is out of range for an axis of size 3"));
        }
    }
}

#[test]
fn callers_may_share_an_executable() {
    let case = Case::of(&[noise(&mut Rng::with_seed(SEED), &[300, 500])], |x| vec![x[0].exp().sum(&[0])]);
    let executable = Executable::new(case.graph.clone());
    let run = || executable.run(&case.inputs, SEED, None).unwrap();
    let alone = run();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..10).for_each(|_| assert_eq!(run(), alone)));
        }
    });
}

#[test]
fn a_node_of_the_wrong_type_is_refused() {
    let builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [2]));
    let y = builder.apply_typed(Prim::Unary(Unary::Neg), &[x], Type::new(DType::F32, [1000]));
    let error = Executable::new(Case::new(&builder, vec![], &[y]).graph)
        .run(&[Tensor::new(&[2], vec![0f32; 2])], SEED, None)
        .unwrap_err();
    assert_eq!(error.to_string(), "a value is typed f32[1000] but is f32[2]");
}

#[test]
fn a_guard_that_the_graph_lacks_is_checked() {
    let builder = Builder::new();
    let x = builder.input("x", Type::new(DType::F32, [Dim::named("n")]));
    let y = builder.apply_typed(Prim::Reshape([2, 3].into()), &[x], Type::new(DType::F32, [2, 3]));
    let executable = Executable::new(Case::new(&builder, vec![], &[y]).graph);
    let run = |n| executable.run(&[Tensor::new(&[n], vec![1f32; n])], SEED, Some(1));
    assert_eq!(run(6).unwrap()[0].shape(), [2, 3]);
    assert_eq!(run(5).unwrap_err().to_string(), "the inputs' sizes must satisfy n == 6, but they give n = 5");
}
