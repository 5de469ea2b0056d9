# Learns how many minutes each bundled piece of work takes. The model predicts in minutes too.
#   condor_submit train.sub recipe=recipes/regression.yaml
# Expect a validation MAE near 13 minutes, and a Pearson correlation near 0.99.
task: regression
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
train_file: data/minutes.csv
validation_share: 0.2
batch_size: 8
learning_rate: 2e-4
num_train_epochs: 10
