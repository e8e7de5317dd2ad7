//! Products of bytes: their sums, their zero points, and the targets that have one kind of byte or none.

use unfuse::{CheckOptions, DType, Program, Target, Tensor, Tensors};

use crate::common::{parse, reloaded};

const QUANTISED: &str = "fn main(x: u8[2, 32, 5, 5], w: i8[6, 16, 3, 3], xz: u8[], wz: i8[6], a: i8[3, 2, 9], b: u8[9, 20], az: i8[2], bz: u8[20]) {
  c = integer_conv(x, w, xz, wz, pads=[1, 0, 1, 2], strides=[1, 2], groups=2)
  m = integer_matmul(a, b, az, bz)
  return c, m
}";

fn random_inputs(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(5);
    let draw = |(name, ty): (&str, unfuse::Type)| {
        let shape = ty.shape.known().unwrap();
        let elements = (0..shape.iter().product()).map(|_: usize| random.i64(0..256));
        (name.to_owned(), Tensor::from_scalars(ty.dtype, &shape, elements))
    };
    program.inputs().into_iter().map(draw).collect()
}

/// The dtypes that the products read.
fn multiplied(program: &Program) -> Vec<DType> {
    let graph = program.graph();
    let products = graph.nodes().iter().filter(|node| matches!(node.op_name(), "dot" | "conv"));
    let mut dtypes: Vec<_> = products.flat_map(|node| node.args.iter().map(|&arg| graph[arg].ty.dtype)).collect();
    dtypes.sort_by_key(|dtype| dtype.name());
    dtypes.dedup();
    dtypes
}

#[test]
fn a_wide_dot_never_saturates_and_a_plain_one_still_wraps() {
    let program = parse(
        "fn main(a: u8[8, 300], b: i8[300, 16]) {
          wide = dot(a, b, contract=[[1], [0]], wide=true)
          plain = dot(b, b, contract=[[1], [1]])
          return wide, plain
        }",
    );
    let inputs = [Tensor::new(&[8, 300], vec![255u8; 2400]), Tensor::new(&[300, 16], vec![-127i8; 4800])];
    let outputs = reloaded(&program, "wide.uf").call(&inputs, Default::default()).unwrap();
    assert_eq!(outputs[0].as_slice::<i32>(), [255 * -127 * 300; 128]);
    assert_eq!(outputs[1].as_slice::<i8>()[0], (127 * 127 * 16) as i8);
}

#[test]
fn zero_points_leave_the_product_of_bytes() {
    let program = parse(QUANTISED);
    assert_eq!(multiplied(&program.lower_to(&Target::default()).unwrap()), [DType::I8, DType::U8]);
    program.check(&CheckOptions { inputs: Some(random_inputs(&program)), ..CheckOptions::default() }).unwrap();
}

#[test]
fn a_target_multiplies_the_bytes_that_it_has() {
    let program = parse(QUANTISED);
    let inputs = random_inputs(&program);
    let expected = program.run(&inputs).unwrap();
    for (kinds, dtypes) in
        [("\"i8\",", vec![DType::I8]), ("\"u8\",", vec![DType::U8]), ("", vec![DType::F32, DType::I32])]
    {
        let target = Target::parse(&format!(r#"dtypes = [{kinds} "i32", "f32", "bool"]"#)).unwrap();
        let fitted = program.lower_to(&target).unwrap();
        assert_eq!(multiplied(&fitted), dtypes);
        assert_eq!(fitted.run(&inputs).unwrap(), expected);
        assert_eq!(reloaded(&fitted, "bytes.onnx").run(&inputs).unwrap(), expected);
    }
}
