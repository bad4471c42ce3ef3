"""Export of calibration maps to SQL, ONNX and torch."""
