# As mimi.yaml, for several voices: a small speaker encoder takes the voice from a reference clip.
# It also suits a small corpus, by token_dropout and codec_embeddings.
__set_seed: !apply:torch.manual_seed [1986]
sample_rate: 24000

llm: !new:cosyvoice.llm.llm.Qwen2LM
    codec: mimi
    codebooks: 4 # with 2, Whisper mishears many words even in the recordings' own tokens
    codec_embeddings: True
    model_size: small
    mix_ratio: [10, 20]
    use_speaker_encoder: True
    spk_embed_dim: 32
    speaker_width: 64
    speaker_blocks: 1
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
        resample_rate: !ref <sample_rate>
        min_sample_rate: 8000
    - !name:cosyvoice.dataset.processor.extract_reference_mel_from_speech
        min_length: 0.6 # short crops, from which the model can learn the voice but not the words
        max_length: 1.0
        num_crops: 1
        feat_extractor: !name:matcha.utils.audio.mel_spectrogram
            sampling_rate: !ref <sample_rate>
            n_fft: 1920
            win_size: 1920
            hop_size: 480
            num_mels: 80
            fmin: 0
            fmax: 8000
    - !name:cosyvoice.dataset.processor.sort
        sort_size: 500
    - !name:cosyvoice.dataset.processor.batch
        batch_type: dynamic
        max_frames_in_batch: 24000

train_conf:
    optim: adamw
    optim_conf:
        lr: 5e-4
        weight_decay: 0.1
    scheduler: constantlr
    scheduler_conf:
        warmup_steps: 500
    token_dropout: 0.3
    max_epoch: 100
    grad_clip: 1
    accum_grad: 1
    log_interval: 50
    save_per_step: -1
