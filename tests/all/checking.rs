//! `check` catches rules that are planted wrong, and names their node.

use unfuse::build::{Args, Composite, Dim, Expr, Gradient, Pullback, Values};
use unfuse::{CheckOptions, DType, GradOptions, Program, Result, Tensor, Type, composite, values};

use crate::common::{floats, parse, tensors};

composite! {
    /// `x^2 / n` for `x[n]`, with a fault in the place that is named.
    struct Faulty: "faulty"("x") { fault: String = String::new() }
}

impl Composite for Faulty {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get(0);
        let n = args.get(0).dim(0);
        Ok(values![match self.fault.as_str() {
            "value" => x.square() / n * 1.001,
            "size of one" => x.square() / n.maximum(2),
            _ => x.square() / n,
        }])
    }

    fn fused(&self, args: &[Option<Tensor>], _: u64) -> Option<Result<Vec<Tensor>>> {
        let x = args[0].as_ref().filter(|_| self.fault != "no kernel")?;
        let squares = x.to_vec::<f64>().into_iter().map(|value| value * value / x.numel() as f64);
        Some(Ok(vec![Tensor::from_scalars(x.dtype(), x.shape(), squares)]))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &[]
    }
}

impl Gradient for Faulty {
    fn pull_back<'g>(&self, call: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let x = call.args.get(0);
        let factor = if self.fault == "gradient" { 2.02 } else { 2.0 };
        vec![call.cotangents[0].map(|dy| dy * x * factor / x.dim(0))]
    }
}

/// A sound node, one with the fault, and a sound one that the fault reaches.
pub fn check(fault: &str) -> Result<String> {
    let program = Program::build(|graph| {
        let mut x = graph.input("x", Type::new(DType::F32, [Dim::named("n")]));
        for (name, fault) in [("before", ""), ("planted", fault), ("after", "")] {
            graph.begin(name, "Faulty");
            x = (x + 3.0).call(Faulty { fault: fault.into() });
        }
        Ok(vec![("y", x)])
    })?;
    Ok(program.check(&CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() })?.to_string())
}

#[test]
fn a_sound_rule_passes_at_several_sizes() {
    let report = check("").unwrap();
    assert!(["n = 1:", "n = 2:", "n = 7:", "kernels: 3"].iter().all(|part| report.contains(part)), "{report}");
}

#[test]
fn a_wrong_value_is_caught() {
    insta::assert_snapshot!(check("value").unwrap_err(), @r#"
    node "planted" (Faulty): with n = 1: lowered and fused differ by up to 2.141e-1, in 1 of 1 elements
      element 0: lowered 2.1429730e2, fused 2.1408321e2; the tolerance is 1.1e-2
    "#);
}

#[test]
fn a_rule_that_is_wrong_only_at_a_size_of_one_is_caught() {
    assert!(check("size of one").unwrap_err().to_string().starts_with("node \"planted\" (Faulty): with n = 1"));
}

#[test]
fn a_wrong_gradient_is_caught() {
    let error = check("gradient").unwrap_err().to_string();
    assert!(error.starts_with("node \"planted\" (Faulty)") && error.contains("central differences"), "{error}");
}

#[test]
fn a_node_with_no_kernel_is_listed() {
    assert!(
        check("no kernel").unwrap().ends_with("kernels: 2\nno fused kernel to compare with: node \"planted\" (Faulty)")
    );
}

#[test]
fn random_sizes_satisfy_the_guards() {
    let program = parse(
        "fn main(x: f32[n, c, l], s: f32[12], window: i64[1]) {
           require 20 <= l
           a = group_norm(x, s, groups=4) y = slice(a, starts=[0, 0, 0], shape=[n, 12, window[0]]) return y }",
    );
    let report = program.check(&CheckOptions::default()).unwrap();
    assert!(report.trials.len() >= 3 && report.trials.iter().all(|trial| trial.sizes.contains("c = 12")), "{report}");
}

#[test]
fn given_inputs_are_used() {
    let program = parse("fn main(x: f32[n]) { y = relu6(x) return y }");
    let report = program
        .check(&CheckOptions { inputs: Some(tensors([("x", floats(&[f32::NAN; 9]))])), ..CheckOptions::default() });
    assert_eq!(report.unwrap().trials[0].sizes, "n = 9");
}

#[test]
fn sizes_grow_until_no_tensor_is_empty() {
    let program =
        parse("fn main(x: f32[n, l]) { y = slice(x, starts=[0, 0], shape=[n, l / 16], steps=[1, 16]) return y }");
    assert_eq!(program.check(&CheckOptions::default()).unwrap().trials.last().unwrap().sizes, "n = 2, l = 32");
}

#[test]
fn a_check_that_can_measure_nothing_fails() {
    let options = CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() };
    let error = |text: &str| parse(text).check(&options).unwrap_err().to_string();
    assert!(error("fn main(x: f32[3]) { y = add(x, nan) return y }").contains("the outputs are not finite"));
    assert!(error("fn main(x: f32[n]) { require 2 * n == 7  return x }").contains("no small sizes satisfy"));
}

#[test]
fn errors_count_against_the_size_of_the_true_values() {
    for (fault, grad) in [("value", None), ("gradient", Some(GradOptions::default()))] {
        let program = Program::build(|graph| {
            let x = graph.input("x", Type::new(DType::F32, [3])) * 1e-2;
            Ok(vec![("y", x.call(Faulty { fault: fault.into() }))])
        });
        let error = program.unwrap().check(&CheckOptions { grad, ..CheckOptions::default() }).unwrap_err();
        assert!(error.to_string().contains("differ"), "{error}");
    }
}

#[test]
fn terms_that_cancel_raise_no_false_alarm() {
    let program = parse("fn main(x: f32[5, 7]) { p = layer_norm(x) y = mean(p, axes=[1]) return y }");
    program.check(&CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() }).unwrap();
}

#[test]
fn overflow_is_told_from_a_wrong_rule() {
    let program = parse("fn main(x: f32[4]) { p = mul(x, 1e20) y = layer_norm(p) return y }");
    assert!(program.check(&CheckOptions::default()).unwrap_err().to_string().contains("they agree in f64"));
    assert!(!check("value").unwrap_err().to_string().contains("they agree in f64"));
}
