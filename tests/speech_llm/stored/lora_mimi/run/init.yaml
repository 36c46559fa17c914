accum_grad: 1
audio_samples: 0
batch_pieces: 1
betas:
- 0.9
- 0.999
cache_dir: null
checkpoint: null
comet_disabled: false
comet_experiment_name: test
comet_project: speech
config: config.yaml
cv_data: corpus/low_0.wav
dpo: false
epoch: -1
eps: 1.0e-08
grad_clip: 1.0
keep_epochs: 5
log_interval: 20
lora_alpha: 32.0
lora_dropout: 0.0
lora_rank: 2
loss_dict: {}
lr: 1.0000000000000002e-06
max_epoch: 2
model: llm
model_dir: run
modules_to_save: []
num_workers: 0
optim: adamw
pretrained_model: null
quintet_format: 1
qwen_pretrain_path: qwen
report_to:
- none
save_per_step: -1
save_time: 31/12/2026 12:37:36
scheduler: constantlr
seed: 1986
step: 0
tag: TRAIN
target_modules:
- all-linear
tensorboard_dir: null
train_data: corpus/metadata.csv
train_type: lora
use_rslora: false
validation_data: 1 utterances (5ac8a86e92a1a0dd)
warmup_steps: 2
weight_decay: null
