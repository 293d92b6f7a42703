"""The sinks that draw curves: TensorBoard, and Weights & Biases."""
