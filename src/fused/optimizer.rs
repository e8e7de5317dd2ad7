//! One step of each optimiser, an element at a time in f64.

use super::broadcast::zip;
use crate::tensor::Tensor;

pub struct Update {
    rate: f64,
    step: f64,
    weight_decay: f64,
}

impl Update {
    pub fn new(rate: &Tensor, step: &Tensor, weight_decay: f64) -> Self {
        Self { rate: rate.get(0).to_f64(), step: step.get(0).to_f64(), weight_decay }
    }

    /// The operands are x, its gradient and the state. `rule` gets the gradient with its decay.
    fn each<const N: usize, const M: usize>(
        &self,
        operands: [&Tensor; N],
        rule: impl Fn([f64; N]) -> [f64; M],
    ) -> Vec<Tensor> {
        let result = |position: usize| {
            zip(operands, |elements| {
                let mut numbers = elements.map(|element| element.to_f64());
                if self.weight_decay != 0.0 {
                    numbers[1] += self.weight_decay * numbers[0];
                }
                rule(numbers)[position].into()
            })
        };
        (0..M).map(result).collect()
    }

    pub fn adagrad(&self, operands: [&Tensor; 3], decay: f64, epsilon: f64) -> Vec<Tensor> {
        let rate = self.rate / (1.0 + self.step * decay);
        self.each(operands, |[x, g, h]| {
            let h = h + g * g;
            [x - rate * g / (h.sqrt() + epsilon), h]
        })
    }

    pub fn adam(&self, operands: [&Tensor; 4], [alpha, beta]: [f64; 2], epsilon: f64, shrink: f64) -> Vec<Tensor> {
        let correction = (1.0 - beta.powf(self.step)).sqrt() / (1.0 - alpha.powf(self.step));
        let rate = if self.step > 0.0 { self.rate * correction } else { self.rate };
        self.each(operands, |[x, g, v, h]| {
            let v = alpha * v + (1.0 - alpha) * g;
            let h = beta * h + (1.0 - beta) * g * g;
            [(1.0 - shrink) * (x - rate * v / (h.sqrt() + epsilon)), v, h]
        })
    }

    pub fn momentum(&self, operands: [&Tensor; 3], [alpha, beta]: [f64; 2], nesterov: bool) -> Vec<Tensor> {
        let beta = if self.step > 0.0 { beta } else { 1.0 };
        self.each(operands, |[x, g, v]| {
            let v = alpha * v + beta * g;
            [x - self.rate * if nesterov { g + alpha * v } else { v }, v]
        })
    }
}
