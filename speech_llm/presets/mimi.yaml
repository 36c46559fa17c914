# From recordings to sound without Qwen's or CosyVoice's weights: Mimi's tokens, and text as bytes. For one voice;
# for many, copy config.yaml's speaker encoder, or train that preset with --codec mimi.
__set_seed: !apply:torch.manual_seed [1986]

llm: !new:cosyvoice.llm.llm.Qwen2LM
    codec: mimi
    codebooks: 2
    model_size: small
    mix_ratio: [10, 10]
    use_speaker_encoder: False
    sampling: !name:cosyvoice.utils.common.ras_sampling
        top_p: 0.8
        top_k: 25
        win_size: 0 # Mimi repeats its codes in every pause

data_pipeline:
    - !name:cosyvoice.dataset.processor.individual_file_opener
    - !name:cosyvoice.dataset.processor.filter
        min_length: 20
        max_length: 3000
        token_min_length: 1
        token_max_length: 400
    - !name:cosyvoice.dataset.processor.resample
        resample_rate: 24000
        min_sample_rate: 8000
    - !name:cosyvoice.dataset.processor.sort
        sort_size: 500
    - !name:cosyvoice.dataset.processor.batch
        batch_type: dynamic
        max_frames_in_batch: 12000

train_conf:
    optim: adamw
    optim_conf:
        lr: 5e-4
        weight_decay: 0.1
    scheduler: constantlr
    scheduler_conf:
        warmup_steps: 500
    max_epoch: 100
    grad_clip: 1
    accum_grad: 1
    log_interval: 50
    save_per_step: -1
