"""Exact resume: the format of a resume state, finding the one to go on from, and saving one."""
