"""Tools of the checkout: benchmarks, demos and the soak test."""
