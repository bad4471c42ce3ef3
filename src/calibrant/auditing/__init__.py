"""Search for feature-defined segments in which probabilities are miscalibrated."""
