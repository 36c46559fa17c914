"""The original's checkpoints, configs and run folders.

checkpoint  A run's `NAME.pt` files, each with its `NAME.yaml`, and which of them is best
choices     What a run chooses beside the original's config: its codec, and a size in place of Qwen's weights
config      What a config says about the language model, its data and its training
hyperyaml   Reads HyperPyYAML as plain data, without importing or calling what it names
names       The original's `llm.pt`: one flat dict of tensors, perhaps with `epoch` and `step`
"""
