# Turns the bundled job records into sentences. Each record has two answers, in a row each.
#   condor_submit train.sub recipe=recipes/seq2seq.yaml
# Expect a validation loss near 0.08.
task: seq2seq
model_name_or_path: google-t5/t5-small
train_file: data/notices.csv
max_length: 64
max_target_length: 48
batch_size: 8
learning_rate: 1e-3
num_train_epochs: 6
