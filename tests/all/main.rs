//! Every test of the public API, in one binary so that it links once.

#[cfg(feature = "cli")]
mod backend;
mod bytes;
mod checking;
#[cfg(feature = "cli")]
mod command;
mod common;
mod exports;
#[cfg(feature = "cli")]
mod files;
mod finding;
mod flow;
mod fuzz;
mod gradients;
mod hostile;
#[cfg(feature = "cli")]
mod manual;
mod network;
mod onnx_advice;
mod onnx_errors;
mod onnx_flow;
mod onnx_keeping;
mod onnx_models;
mod onnx_narrow;
mod onnx_preview;
mod onnx_reading;
mod onnx_runtime;
mod onnx_sequences;
mod onnx_sizes;
mod open_graph;
mod paddle;
mod paddle_exports;
mod pictures;
mod pytorch;
mod random_graphs;
mod random_regions;
mod readers;
mod registry;
mod right_gradients;
mod right_numbers;
mod targets;
mod text;
