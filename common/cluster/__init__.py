"""The ranks, their devices and their signals."""
