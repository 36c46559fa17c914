"""Loading a trained model, and generating with it."""
