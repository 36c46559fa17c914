"""From the user's files to batches.

cache                A folder of MIDI or session files as windows of ids
encoding             The base of both MIDI tokenizers
encoding_multitrack  The default encoding
encoding_original    MODEL-W's 434 tokens: `BAR (POS PITCH VEL DUR)*` in 4/4, at one tempo, with all instruments merged
feed                 Training batches
instruments          General MIDI's instruments by name
labels               The labels that a song is conditioned on, and how they are inferred from a file's name and notes
midi_append          Adds new bars or a new part to the user's own MIDI file, whose events all stay as they are
midi_controls        The sustain pedal, and drum parts as GS, XG and GM2 declare them
midi_notes           Pairs a track's note-ons with its note-offs
midi_read            A MIDI file parser that is as forgiving as players are. mido refuses many files that play well
midi_write           Writing a song as a type 1 MIDI file: a track of tempos and metres, then a track for each program
session              Session JSON (daw_session_spec_v0.3): a song as clips on tracks
song                 A song as notes in ticks, between MIDI files and tokens
tokenizer            Reads and writes a `tokenizer/` folder, and builds the encoding that a tokenizer config describes
"""
