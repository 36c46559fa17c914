"""The training loop, and what it is made of.

best_score       The best validation score so far, which picks a run's best checkpoint
divergence       The way back from a divergence: the last checkpoint before the loss rose
engine           A model and its optimiser spread over the ranks, by PyTorch's DDP or FSDP2
engine_choice    The cheapest engine that fits the device, and whether to recompute activations
evaluation       Validation during training: forward passes shared among the ranks, and their sums
graph_choice     Whether a run replays CUDA graphs
job              What a trainer hands the loop
kernel_choice    Which kernels a run uses: the device's table, then the start-up race, whose result the run keeps
limits           Sizes and learning rates that no run can mean
loop             The training loop
memory           An estimate of the GPU memory that a rank needs
meter            Throughput, MFU, peak memory and time left, and the progress bar
metrics          Writing and reading metrics: `metrics.jsonl` and TensorBoard
muon             Muon: SGD with momentum, whose update of each hidden matrix is orthogonalised
optim            Adam with clipping, and fp16's loss scale
resume_checks    What a resumed run is refused for, and what it is told
run              One run in one output folder: its ranks, its lock, its log, and where it starts
saving           Writing a resume state from all ranks, in the background
schedules        Learning-rate schedules
sharding         Who holds what: whole tensors dealt out to the ranks, and the rows that FSDP2 gives each
spikes           Telling a spike of the gradient norm from the usual noise
start            Before the first step: choose the plan, check what is resumed, say what will run, and build the engine
tracker_process  Weights & Biases and Comet, each in a process of its own, which is fed lines of JSON
trackers         The experiment trackers of a run, as one list of sinks
"""
