"""A Graph as an ONNX model for Qualcomm's compiler, which computes in float16 and int32.

`support` says what can be rendered, and `objections` which constants can't be held. `legalize`
rewrites a Graph into what the NPU computes well, with `patterns`, `masks` and `formulas`. `watch`,
`underflow` and `integers` find what a call's values must satisfy, and `checks` measures that.
`model` writes the result, with `operators` and `windows`, and `guarded` makes its second form.
`integer_layers` finds what is quantized, and `qdq` writes that.
"""
