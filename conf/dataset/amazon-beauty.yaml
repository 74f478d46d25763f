defaults:
  - file

name: amazon-beauty
header: false
user: 0
item: 1
rating: 2
time: 3
origin:
  folder: amazon-beauty
  files:
    - name: ratings_Beauty.csv
      url: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_Beauty.csv
      checksum: sha256:17d5232b90444beecfe758ce1446e5300230491f3a88ac802992ca95fc4c150f
  page: https://snap.stanford.edu/data/amazon/productGraph/
  terms: not stated
  citation: McAuley et al., Amazon product data, 2014
  paper: [1210271, 249274, 2023070, 0.99999]
