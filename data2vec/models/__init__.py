"""The ViT encoder, and the pretraining and classification models around it.

classifier  The encoder with a linear head, and the fine-tuning recipe's drop path and layer-wise lr decay
encoder     The post-norm ViT, with its FLOP and memory estimates
plain       The trained model in torch's own ops, which exporters can trace at any batch size
pretrainer  data2vec 2.0: from a few patches, a student predicts what its own moving average makes of the whole image
"""
