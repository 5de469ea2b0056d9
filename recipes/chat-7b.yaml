# LoRA on a 7B chat model. Its frozen weights take 15 GB of GPU memory and of disk; a checkpoint takes 0.5 GB.
#   condor_submit train.sub recipe=recipes/chat-7b.yaml gpu_memory=32GB memory=40GB disk=50GB
# With --load_in_4bit, gpu_memory=10GB will do. See docs/large-models.md.
# The resources are estimates, and there is no score to expect yet: this recipe has not been run on a GPU.
task: causal
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
train_file: data/chat.jsonl  # put your own conversations here
lora_rank: 16
max_length: 2048
batch_size: 16
learning_rate: 1e-4
warmup_steps: 0.03
lr_scheduler_type: cosine
num_train_epochs: 2
