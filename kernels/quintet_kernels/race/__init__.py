"""The start-up race: the GPU at hand checks and times each op's kernels at the model's shapes, and the fastest runs.

entries     which ops a model has, and each op's candidates
trials      checks one candidate against its twin, and times it
comparison  the errors that a trial limits
row_inputs  the arguments with which the layers call the row kernels
process     runs trials in a process of its own, which a faulting kernel may take down
referee     the order of trials, and their time limit
report      the record of a race: each op's choice, kernels.json, the banner's lines, and the plan that follows
cache       keeps reports, so that a device races once
"""
