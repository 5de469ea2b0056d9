# Sorts the bundled help-desk messages into four topics, in about a minute on a laptop.
# A recipe's names are those of the flags (docs/settings.md), and a flag beats the recipe.
# Expect a validation accuracy near 0.92, which is 22 of the 24 rows.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
train_file: data/sample.csv
validation_share: 0.2
batch_size: 8
learning_rate: 2e-4
warmup_steps: 10
num_train_epochs: 8
