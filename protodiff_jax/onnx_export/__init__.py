"""A classifier as one ONNX file: its resizing, its encoders and its weighing of the evidence."""
