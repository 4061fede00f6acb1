"""The CUDA back end. Importing it needs the extension, but no GPU."""

from .backend import CudaBackend

__all__ = ["CudaBackend"]
