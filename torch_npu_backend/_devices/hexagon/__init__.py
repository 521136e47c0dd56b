"""Qualcomm's Hexagon NPU, through the QNN provider of ONNX Runtime."""
