import torch


def write_mimi(folder):
    """A tiny random Mimi with four codebooks."""
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_filters=2, codebook_dim=8, vector_quantization_hidden_dimension=8)
    sizes |= dict(num_hidden_layers=1, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2, head_dim=8)
    model = MimiModel(MimiConfig(num_quantizers=4, upsample_groups=16, **sizes))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # the codebooks start as zeros
            buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder
