"""Tensors only: runs the steps that the engine plans, on one device."""
