defaults:
  - file

name: ml-100k
member: u.data
header: false
user: 0
item: 1
rating: 2
time: 3
origin:
  folder: ml-100k
  files:
    - name: u.data
      archive: ml-100k.zip
      url: https://files.grouplens.org/datasets/movielens/ml-100k.zip
      mirrors: []  # the terms forbid redistribution; list a copy of your own here
      checksum: sha256:50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229
  page: https://grouplens.org/datasets/movielens/
  terms: research use with acknowledgement; no redistribution or commercial use without GroupLens's permission
  citation: Harper and Konstan, "The MovieLens Datasets", 2015
  paper: [943, 1682, 100000, 0.93695]
