"""Bundle creation: ONNX export, feature selection, calibration, quantization and fusion."""
