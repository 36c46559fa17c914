"""Inference with a trained model.

decoding  Continuing a text, and scoring a token file
"""
