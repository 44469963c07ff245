"""Plain PyTorch: the specification that other back ends are tested against, and their fallback."""

from ascend_ray.backends.portable.backend import PortableBackend

__all__ = ["PortableBackend"]
