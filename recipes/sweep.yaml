# Four runs of the demo recipe, one for each combination.
#   htctune sweep recipes/sweep.yaml
# Expect a validation accuracy near 1.0 at 3e-4, and from 0.67 to 0.88 at 5e-5.
config: recipes/demo.yaml
num_train_epochs: 3
grid:
  learning_rate: [5e-5, 3e-4]
  batch_size: [8, 16]
