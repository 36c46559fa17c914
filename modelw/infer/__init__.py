"""Sampling songs from a trained model, and scoring them."""
