"""The core that all trainers share."""
