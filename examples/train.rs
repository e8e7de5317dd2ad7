//! Trains a small classifier to tell three spirals apart: `cargo run --release --example train`.

use fastrand::Rng;
use unfuse::{DType, GradOptions, Program, Result, Tensor, Tensors};

const CLASSIFIER: &str = "
    fn main(points: f32[n, 2], labels: i64[n], w1: f32[2, 32], b1: f32[32], w2: f32[32, 3], b2: f32[3]) {
      hidden = gemm(points, w1, b1)
      active = gelu(hidden)
      scores = gemm(active, w2, b2)
      loss = cross_entropy(scores, labels)
      guesses = argmax(scores, axis=1)
      return loss, guesses
    }";

const WEIGHTS: [&str; 4] = ["w1", "b1", "w2", "b2"];
const POINTS: usize = 300;
const LEARNING_RATE: f32 = 0.5;

fn spirals(random: &mut Rng) -> (Tensor, Tensor) {
    let labels: Vec<i64> = (0..POINTS as i64).map(|point| point % 3).collect();
    let points = labels.iter().flat_map(|&arm| {
        let radius = 0.2 + 1.8 * random.f32();
        let angle = arm as f32 * std::f32::consts::TAU / 3.0 + 2.0 * radius + 0.3 * random.f32();
        [radius * angle.cos(), radius * angle.sin()]
    });
    (Tensor::new(&[POINTS, 2], points.collect()), Tensor::new(&[POINTS], labels))
}

/// Prints its progress, and returns the loss at each step.
fn train(steps: usize) -> Result<Vec<f32>> {
    let model = Program::parse(CLASSIFIER)?;
    let step = model.grad(&GradOptions { wrt: WEIGHTS.map(String::from).into(), ..GradOptions::default() })?.lower()?;

    let mut random = Rng::with_seed(1);
    let (points, labels) = spirals(&mut random);
    let mut inputs = Tensors::from([
        ("points".into(), points),
        ("labels".into(), labels),
        ("grad_loss".into(), Tensor::scalar(1f32)),
    ]);
    for (name, ty) in model.inputs().into_iter().filter(|(name, _)| WEIGHTS.contains(name)) {
        let shape = ty.shape.known().expect("a weight has known sizes");
        let values = (0..shape.iter().product::<usize>()).map(|_| random.f32() - 0.5);
        inputs.insert(name.into(), Tensor::from_scalars(DType::F32, &shape, values));
    }

    let mut losses = Vec::new();
    for count in 0..=steps {
        let outputs = step.run(&inputs)?;
        for name in WEIGHTS {
            let weight = &inputs[name];
            let gradient = outputs[&format!("grad_{name}")].as_slice::<f32>();
            let moved =
                weight.as_slice::<f32>().iter().zip(gradient).map(|(weight, slope)| weight - LEARNING_RATE * slope);
            inputs[name] = Tensor::new(weight.shape(), moved.collect());
        }
        losses.push(outputs["loss"].as_slice::<f32>()[0]);
        if count % 50 == 0 {
            let right =
                outputs["guesses"].scalars().zip(inputs["labels"].scalars()).filter(|(guess, label)| guess == label);
            println!("step {count:3}  loss {:.4}  right {} of {POINTS}", losses[count], right.count());
        }
    }
    Ok(losses)
}

fn main() -> Result<()> {
    train(500).map(drop)
}

#[test]
fn the_loss_falls() {
    let losses = train(300).unwrap();
    assert!(losses[300] < losses[0] / 4.0, "from {} to {}", losses[0], losses[300]);
}
