"""Out-of-sample evaluation and ranking of calibration methods."""
