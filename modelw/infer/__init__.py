"""Sampling songs from a trained model, and scoring them.

added_part  Writes a new part against a given piece
decoding    Sampling songs in batches, with a KV cache and the grammar
form        What a musician fixes about a song, and the grammar then enforces: its band, length and metre
grammar     Constrained decoding: a mask of the tokens that may come next, so that any sample is a well-formed song
piano_roll  A song as a picture: time across, pitch up, a colour for each instrument family
prompts     The flags that `generate` and `api` share: what to ask for, and how to sample it
quality     MODEL-W's quality scores of a song, each from 0 to 1. Times are seconds, and bars are 4/4 at the first tempo
rendering   Turns a MIDI file into sound, with the program fluidsynth
"""
