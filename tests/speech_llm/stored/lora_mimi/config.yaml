# For a tiny Qwen2 on a CPU: 64 speech codes and a small speaker encoder.
__set_seed: !apply:torch.manual_seed [1986]
qwen_pretrain_path: ''
sample_rate: 24000

llm: !new:cosyvoice.llm.llm.Qwen2LM
    speech_token_size: 64
    mix_ratio: [2, 3]
    length_normalized_loss: True
    lsm_weight: 0
    use_speaker_encoder: True
    spk_embed_dim: 8
    speaker_width: 32
    speaker_blocks: 1
    llm: !new:cosyvoice.llm.llm.Qwen2Encoder
        pretrain_path: !ref <qwen_pretrain_path>
    sampling: !name:cosyvoice.utils.common.ras_sampling
        top_p: 0.8
        top_k: 25
        win_size: 10
        tau_r: 0.1

data_pipeline:
    - !name:cosyvoice.dataset.processor.individual_file_opener
    - !name:cosyvoice.dataset.processor.filter
        min_length: 20
        max_length: 40960
        token_min_length: 1
        token_max_length: 200
    - !name:cosyvoice.dataset.processor.resample
        resample_rate: !ref <sample_rate>
    - !name:cosyvoice.dataset.processor.extract_reference_mel_from_speech
        min_length: 0.1
        max_length: 0.2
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
        sort_size: 32
    - !name:cosyvoice.dataset.processor.batch
        batch_type: dynamic
        max_frames_in_batch: 1000

train_conf:
    optim: adamw
    optim_conf:
        lr: 2e-3
    scheduler: constantlr
    scheduler_conf:
        warmup_steps: 20
    max_epoch: 3
    grad_clip: 1
    accum_grad: 1
    log_interval: 20
    save_per_step: -1
