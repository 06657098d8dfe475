"""The result store, its file formats, and the processes that share it. It does not import torch."""
