"""CUDA graphs: a section of a model, recorded once for each size, then launched as a whole in each direction."""

from quintet_kernels.graphs.padding import padded_rows, padded_size
from quintet_kernels.graphs.sections import Graphs, enabled, in_section, section, using

__all__ = ["Graphs", "enabled", "in_section", "padded_rows", "padded_size", "section", "using"]
