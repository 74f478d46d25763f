name: paper
lr: 1e-3
batch_size: 2048
negatives: 1            # sampled per positive
monitor: valid_ndcg@20  # the metric of early stopping and of the best epoch
patience: 10            # epochs without a better monitor
plateau_patience: null  # replaces patience until validation is clearly above the popularity baseline
base_dim: null          # steps and initial weights are those of this width, times sqrt(base_dim / width)
wide_only: false        # true leaves the widths below base_dim unscaled
init_scale: 1           # a further factor on the tables' initial weights
l2: 0                   # penalty on the batch's rows
top_k: [5, 10, 20]
valid_users: null       # rank at most this many users in each validation; the test ranks all
refit: false            # true tests and stores a second fit, on the training and validation parts
dtype: null             # float16 or int8 evaluates the vectors as they are stored in that type
