# Teaches a small chat model the bundled answers. Any GPU will do, with train.sub's default resources.
#   condor_submit train.sub recipe=recipes/chat.yaml
# Expect a validation loss near 3.2. The sample is too small to teach much.
task: causal
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: data/chat.jsonl
lora_rank: 16
max_length: 1024
batch_size: 8
learning_rate: 5e-4
num_train_epochs: 3
logging_steps: 2
