# A small study of the demo recipe: four settings with two seeds each, of which the better half goes on at each rung.
#   htctune sweep recipes/study.yaml
# Expect the chosen setting to have a validation accuracy of about 0.9 or more.
config: recipes/demo.yaml
grid:
  learning_rate: [5e-5, 3e-4]
  batch_size: [8, 16]
seeds: 2
halving: 2
predict: data/sample.csv
