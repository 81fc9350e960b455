"""CustomOp and its layers. Only this package calls C++, and it takes tensors, not requests."""
