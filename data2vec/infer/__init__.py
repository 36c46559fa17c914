"""A trained model at work.

features  A checkpoint's model over a folder of images, for `features` and `evaluate`
probes    Evaluates frozen features with a k-nearest-neighbour (k-NN) vote and a linear probe
"""
