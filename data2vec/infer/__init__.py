"""Feature extraction, and the probes that score features.

features  Runs a checkpoint's model over a folder of images, for `features` and `evaluate`
probes    Evaluates frozen features with a k-nearest-neighbour (k-NN) vote and a linear probe
"""
