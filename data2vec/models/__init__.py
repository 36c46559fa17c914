"""What the shared decoder does not cover.

classifier  The encoder with a linear head, and the fine-tuning recipe's drop path and layer-wise lr decay
encoder     The post-norm ViT. B images, N rows, L patches, K visible patches, T tokens in a row (CLS first), D width
pretrainer  data2vec 2.0: from a few patches, a student predicts what its own moving average makes of the whole image
"""
