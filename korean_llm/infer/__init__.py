"""A trained model at work.

decoding  A trained model at work: continuing a text, and scoring a token file
"""
