"""The ranks, their devices and their signals.

group     The process group
hardware  Devices: their peak speed for MFU, what a dry run plans for, and the plan of a command that does not train
heap      Memory reuse for training on a CPU
numa      Keeping a rank on the CPUs next to its GPU
signals   Stop signals only set a flag, which the loop shares with the other ranks at each step
"""
