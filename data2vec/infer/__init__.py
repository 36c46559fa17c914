"""Feature extraction, the probes that score features, and exports."""
