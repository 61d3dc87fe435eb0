"""TensorRT: the choice of backend, and the build."""
