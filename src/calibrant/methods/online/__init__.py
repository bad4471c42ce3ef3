"""Online calibration: Kalman filters that are updated each period, and adapt to the drift rate."""
