"""CUDA graphs: a section of a model, recorded once for each size, then launched as a whole in each direction.

capture   One section's forward and backward graph, for one size of its inputs
padding   The few sizes that inputs of any size are padded to
recorder  Recording a function's launches on a GPU
sections  What a model calls, and which capture then runs
"""

from quintet_kernels.graphs.padding import padded_rows, padded_size
from quintet_kernels.graphs.sections import Graphs, enabled, in_section, section, using

__all__ = ["Graphs", "enabled", "in_section", "padded_rows", "padded_size", "section", "using"]
