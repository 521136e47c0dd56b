"""A strict stand-in for CANN, built around Huawei's real headers and real kernel compiler.

`toolkit` lays out the folder that the product finds. Its libraries forward every call to `runtime`,
which queues work on a `machine`. Library ops run as `operators`, and kernels in the `interpreter`.
"""
