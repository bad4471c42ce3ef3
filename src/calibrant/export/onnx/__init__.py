"""Export of calibration maps as ONNX models."""
