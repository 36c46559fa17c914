"""The scorecard: bits per byte, multiple choice, and what a model's replies are like."""
