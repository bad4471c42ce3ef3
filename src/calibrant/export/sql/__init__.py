"""Export of calibration maps as SQL expressions."""
