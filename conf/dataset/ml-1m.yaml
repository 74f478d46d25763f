defaults:
  - file

name: ml-1m
member: ratings.dat
header: false
user: 0
item: 1
rating: 2
time: 3
origin:
  folder: ml-1m
  files:
    - name: ratings.dat
      archive: ml-1m.zip
      url: https://files.grouplens.org/datasets/movielens/ml-1m.zip
      mirrors: []  # the terms forbid redistribution; list a copy of your own here
      checksum: sha256:a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20
  page: https://grouplens.org/datasets/movielens/
  terms: research use with acknowledgement; no redistribution or commercial use without GroupLens's permission
  citation: Harper and Konstan, "The MovieLens Datasets", 2015
  paper: [6040, 3706, 1000209, 0.9757]
