"""A Graph as an ONNX model for Qualcomm's compiler, which computes in float16 and int32.

`target` lists its ops. `refusals` adds what a list can't say, and `graph_refusals` the constants
that it can't hold. `legalize` rewrites a Graph into what the NPU computes well, with `patterns`,
`masks`, `masked_rows`, `rescale` and `formulas`. `form` says which lowering it gets: `shortcuts`
picks the NPU's own ops, and `scales`, `layouts`, `heads` and `rows` make it cheap for its `tiles`.
`watch`, `passes.underflow` and `passes.cancellation` find what a call's values must satisfy,
`measure` measures those values, and `checks` tests them. `model` writes the result, with `builder`,
`operators` and `windows`, and `guarded` makes its second form. `integer_layers` finds what is
quantized, and `qdq` and `weight_only` write that.
"""
