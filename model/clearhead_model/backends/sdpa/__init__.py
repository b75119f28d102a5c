"""The reference backend: plain torch with scaled_dot_product_attention, on a CPU or a GPU."""

from .backend import SdpaBackend

__all__ = ["SdpaBackend"]
