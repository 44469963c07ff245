"""Huawei Ascend NPUs, through torch_npu. Importing this package does not import torch_npu."""
