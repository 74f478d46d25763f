defaults:
  - file

name: modcloth
user: user_id
item: item_id
rating: quality
origin:
  folder: modcloth
  files:
    - name: modcloth_final_data.json
      archive: modcloth_final_data.json.gz
      url: https://mcauleylab.ucsd.edu/public_datasets/data/modcloth/modcloth_final_data.json.gz
  page: https://mcauleylab.ucsd.edu/public_datasets/data/modcloth/
  terms: citation requested
  citation: Misra, Wan and McAuley, RecSys 2018
  paper: [9000, 10000, 500000, 0.99945]
