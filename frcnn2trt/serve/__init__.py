"""Packages for Triton, DeepStream and C++."""
