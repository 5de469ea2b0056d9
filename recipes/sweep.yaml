# Four runs of the demo recipe, one for each combination.
#   htctune sweep recipes/sweep.yaml
# Expect a validation accuracy from 0.88 to 0.96. Its 24 rows cannot tell these settings apart.
config: recipes/demo.yaml
num_train_epochs: 3
grid:
  learning_rate: [5e-5, 3e-4]
  batch_size: [8, 16]
