"""Calibration methods: pure functions from a `Sample` to a map, and their registry."""
