"""What a run saves, and how it finds that again.

async_save       Saving in the background, one save at a time
checkpoint_list  A trainer's checkpoints in a folder: listing them by number, and pruning the old ones
names            Converts weights and Adam's state between our tensor names and an original trainer's
peft             LoRA adapters as the PEFT library saves them
resume_search    Finding what a run resumes from, and moving what came after that into `superseded/`
resume_state     `resume/step-N/`: everything that a run needs to go on, the same for all trainers, ranks and precisions
tensor_pieces    Tensors that several ranks have saved, each some of the rows
"""
