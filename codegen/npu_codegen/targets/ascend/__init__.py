"""A Graph as tasks for Huawei's ACL runtime.

`legalize` turns the composites into calls of the `aclnn` library. The shared passes lower and fuse
the rest. `dispatch` makes each nest an MLIR kernel or more calls, and `task_code` renders the
Program that is assembled from those.
"""
