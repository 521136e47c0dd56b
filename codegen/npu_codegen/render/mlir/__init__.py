"""Loop nests as MLIR, for the vector cores of Huawei's Ascend."""
