"""From a position in the data to batches on the device."""
