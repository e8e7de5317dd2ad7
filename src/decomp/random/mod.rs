//! Random draws. Each turns one `random` primitive into its distribution, so a gradient sees the same numbers.
//!
//! `stream` tells the draws of a program apart. With `seed`, a draw is the same in every run.

use std::f64::consts::TAU;

use crate::decomp::reduction::softmax::softmax;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, bail, ensure};
use crate::fused::random::Draws;
use crate::ir::{Args, Composite, Expr, Prim, Scan, Type, Values, select};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// Floats drawn evenly from `low` up to `high`.
    pub struct Uniform: "uniform"() {
        shape: Shape = Shape::scalar(),
        dtype: DType = DType::F32,
        low: f64 = 0.0,
        high: f64 = 1.0,
        stream: u32 = 0,
        seed: Option<u64> = None,
    }

    /// Floats drawn from a normal distribution, by the Box-Muller transform.
    pub struct Normal: "normal"() {
        shape: Shape = Shape::scalar(),
        dtype: DType = DType::F32,
        mean: f64 = 0.0,
        std: f64 = 1.0,
        stream: u32 = 0,
        seed: Option<u64> = None,
    }

    /// 1 with the probability `p`, else 0.
    pub struct Bernoulli: "bernoulli"("p") { dtype: DType = DType::F32, stream: u32 = 0, seed: Option<u64> = None }

    /// `y, mask`: each element is 0 with the probability `ratio`, and otherwise divided by `1 - ratio`. Where
    /// `training` is given and false, `y` is `x`.
    pub struct Dropout: "dropout"("x", "ratio", "training?") { stream: u32 = 0, seed: Option<u64> = None }

    /// `samples` class numbers for each row of `[N, C]` logits, drawn from its softmax with replacement.
    pub struct Multinomial: "multinomial"("logits") {
        samples: i64 = 1,
        dtype: DType = DType::I32,
        stream: u32 = 0,
        seed: Option<u64> = None,
    }
}

/// Numbers in `[0, 1)`, in the dtype that `ty` is computed in.
fn draw<'g>(args: Args<'_, 'g>, ty: Type, stream: u32, seed: Option<u64>) -> Result<Expr<'g>> {
    ensure!(ty.dtype.is_float(), "dtype must be a float, but it is {}", ty.dtype);
    let numbers = args.builder().apply(Prim::Random { dtype: ty.dtype.widened(), shape: ty.shape, stream, seed }, &[]);
    Ok(numbers)
}

impl Composite for Uniform {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let unit = draw(args, Type::new(self.dtype, self.shape), self.stream, self.seed)?;
        Ok(values![(unit * (self.high - self.low) + self.low).cast(self.dtype)])
    }

    fn fused(&self, _: &[Option<Tensor>], seed: u64) -> Fused {
        let draws = Draws::new(self.seed.unwrap_or(seed), self.stream, self.dtype);
        Some(Ok(vec![draws.uniform(&self.shape.known()?, self.low, self.high)]))
    }

    fn samples(&self) -> &[&str] {
        &["; shape=[2, 3]", "; shape=[4], dtype=f64, low=-3, high=5, seed=7"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RandomUniform", "onnx:RandomUniformLike", "paddle:uniform"]
    }
}

impl Composite for Normal {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let pairs = draw(args, Type::new(self.dtype, self.shape.splice(0..0, &[2.into()])), self.stream, self.seed)?;
        // `1 - u` is exact, and never 0.
        let standard = ((1.0 - pairs.at(0, 0)).log() * -2.0).sqrt() * (pairs.at(0, 1) * TAU).cos();
        Ok(values![(standard * self.std + self.mean).cast(self.dtype)])
    }

    fn fused(&self, _: &[Option<Tensor>], seed: u64) -> Fused {
        let draws = Draws::new(self.seed.unwrap_or(seed), self.stream, self.dtype);
        Some(Ok(vec![draws.normal(&self.shape.known()?, self.mean, self.std)]))
    }

    fn samples(&self) -> &[&str] {
        &["; shape=[2, 3]", "; dtype=f64, mean=-3, std=0.5, seed=7", "; shape=[5], dtype=f16"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RandomNormal", "onnx:RandomNormalLike", "paddle:gaussian"]
    }
}

impl Composite for Bernoulli {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let p = args.float("p")?.widened();
        Ok(values![draw(args, p.ty(), self.stream, self.seed)?.lt(p).cast(self.dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], seed: u64) -> Fused {
        let p = args[0].as_ref()?;
        Some(Ok(vec![Draws::new(self.seed.unwrap_or(seed), self.stream, p.dtype()).bernoulli(p).cast(self.dtype)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in 0..1", "f64[n] in 0..1; dtype=bool"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Bernoulli", "paddle:bernoulli"]
    }
}

impl Composite for Dropout {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let ratio = args.float("ratio")?.reshape(Shape::scalar()).cast_like(x);
        let ratio =
            args.optional("training").map_or(ratio, |training| select(training.reshape(Shape::scalar()), ratio, 0.0));
        let kept = draw(args, x.ty(), self.stream, self.seed)?.ge(ratio);
        Ok(values![(x * select(kept, 1.0 / (1.0 - ratio), 0.0)).cast_like(args.get("x")), kept])
    }

    fn fused(&self, args: &[Option<Tensor>], seed: u64) -> Fused {
        let arg = by_name(self, args);
        let x = arg("x")?;
        let training = arg("training").is_none_or(|training| training.as_slice::<bool>()[0]);
        let ratio = if training { arg("ratio")?.get(0).to_f64() } else { 0.0 };
        Some(Ok(Draws::new(self.seed.unwrap_or(seed), self.stream, x.dtype()).dropout(x, ratio)))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[] in 0.2..0.6", "f64[n], f64[] in 0.2..0.6, bool[]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Dropout", "paddle:dropout"]
    }
}

impl Composite for Multinomial {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let logits = args.float("logits")?.cast(DType::F64);
        let [rows, classes] = logits.shape()[..] else {
            bail!("the logits must be [N, C], but they are {}", args.get("logits").ty())
        };
        args.builder().require(Guard::AtMost(Dim::ONE, classes), || "there is no class to draw".to_owned())?;
        let unit = draw(args, Type::new(DType::F64, [rows, self.samples.into()]), self.stream, self.seed)?;
        // A draw's class is the number of bounds that it has passed. The last bound is 1, or a rounding short of it.
        let bounds = softmax(logits, 1).scan(Scan::Sum, 1).narrow(1, 0, classes - 1);
        let passed = bounds.unsqueeze(&[1]).le(unit.unsqueeze(&[2]));
        Ok(values![passed.cast(DType::I64).sum(&[2]).cast(self.dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], seed: u64) -> Fused {
        let draws = Draws::new(self.seed.unwrap_or(seed), self.stream, DType::F64);
        Some(Ok(vec![draws.multinomial(args[0].as_ref()?, self.samples as usize).cast(self.dtype)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 4]; samples=5", "f64[n, c]; dtype=i64"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Multinomial"]
    }
}
