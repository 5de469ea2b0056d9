# The run of CHTC's example: one to five stars from 650,000 reviews.
#   condor_submit train.sub recipe=recipes/yelp.yaml
# There is no score to expect yet: this recipe needs a GPU, and has not been run on one.
model_name_or_path: google-bert/bert-base-cased
dataset_name: Yelp/yelp_review_full
validation_split: test
max_length: 512
batch_size: 32  # the example takes 8 for each GPU; 32 keeps one GPU busy
num_train_epochs: 1
eval_steps: 5000
logging_steps: 100
