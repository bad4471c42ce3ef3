"""Numerical kernels that assume validated input: arrays, blocks, binning and optimization."""
