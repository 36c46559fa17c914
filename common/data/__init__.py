"""From a position in the data to batches on the device.

disk_cache  A folder of preprocessed data that runs share
feed        Data loading: from a position in the data to a step's micro-batches on the device
packing     Sequence packing: token rows of unequal length as one batch for `LanguageModel`, without padding
"""
