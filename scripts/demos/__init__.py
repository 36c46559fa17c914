"""The data of the demos."""
