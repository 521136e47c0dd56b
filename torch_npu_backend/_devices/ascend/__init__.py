"""Huawei's Ascend 910B, through CANN's ACL runtime and without `torch_npu`."""
