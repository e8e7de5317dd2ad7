//! Products and other linear algebra.

pub mod batched;
pub mod cross;
pub mod det;
pub mod einsum;
pub mod matmul;
