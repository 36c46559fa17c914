"""The speech model around the shared decoder, and the pretrained codec and speech recogniser."""
