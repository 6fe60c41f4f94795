"""PyTorch modules and programs, as graphs whose nodes call torch's own ops."""

import torch  # noqa: F401
