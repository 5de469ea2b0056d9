# Marks the places and the software in the bundled sentences. Capitals help with names, so the model is a cased one.
#   condor_submit train.sub recipe=recipes/entities.yaml
# Expect a validation F1 near 1.0, since the sample is easy.
task: token_classification
model_name_or_path: google-bert/bert-base-cased
train_file: data/names.conll
validation_share: 0.2
batch_size: 8
learning_rate: 1e-4
num_train_epochs: 4
