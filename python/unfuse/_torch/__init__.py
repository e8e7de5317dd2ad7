"""PyTorch's graphs in Python: `from_torch`, and the back ends of `torch.compile`. Reading the ops is done in Rust."""
