"""The ViT encoder, and the pretraining and classification models around it."""
