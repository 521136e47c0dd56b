"""A Graph as an ONNX model for Qualcomm's compiler, which computes in float16 and int32.

`support` says what can be rendered. `patterns` and `legalize` rewrite a Graph into what the NPU
computes well, `ranges` finds the values that it can't hold, and `model` writes the result.
`integer_layers` finds what is quantized, and `qdq` writes that.
"""
