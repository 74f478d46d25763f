_target_: embscale.data.datamodule.InteractionDataModule
name: null          # in results; by default the name of the file or directory
path: null          # one file, or a directory with train.*, test.* and optionally valid.*

# Required only where the file is ambiguous
user: null          # a column's name, or its zero-based position
item: null
rating: null
time: null
format: null        # table or adjacency
header: null        # true or false
separator: null     # comma, semicolon, tab, space, pipe, colons or ctrl-a
quotes: true        # false makes " an ordinary character
encoding: utf-8
member: null        # a file in an archive or directory, a sheet, or a pattern for several
day_first: null     # for dates such as 01/02/2024
time_format: null   # a strptime format such as %y/%m/%d, ISO8601 or number
verbatim_ids: null  # true keeps NA as an id, and 7.0 distinct from 7

# Filters, applied in this order
where: null         # COLUMN=VALUE|VALUE, COLUMN!=VALUE or COLUMN>NUMBER (>=, <, <=); join several with &
min_rating: null
sample_users: null  # a fraction of the users
k_core: null

# What is predicted
target: null        # COLUMN=VALUE: train on all rows, and validate and test on these alone
repeats: false      # true: an item that a user already has can be a target, and can be listed

split: random       # or time, cutoff, leave_one_out
split_seed: 0
resplit: false      # true pools a predefined split and splits it again
