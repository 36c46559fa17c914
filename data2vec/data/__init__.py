"""From the user's files to batches.

augment    Image augmentation
bit_depth  From an image file with up to 16 bits a channel to 8-bit RGB
cache      From a file to an RGB image, through the node's cache
feed       Which images a step holds, and how they become batches
masking    Block masking for a whole batch at once
sources    Finding the images below a folder, with their classes if it has any
"""
