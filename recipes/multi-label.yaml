# Finds all the topics of each bundled help-desk request. A cell such as gpu;login holds two labels.
#   condor_submit train.sub recipe=recipes/multi-label.yaml
# Expect a validation micro F1 near 1.0, since the sample is easy.
task: multi_label
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
train_file: data/requests.csv
validation_share: 0.2
batch_size: 8
learning_rate: 2e-4
num_train_epochs: 10
