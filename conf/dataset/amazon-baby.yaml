defaults:
  - file

name: amazon-baby
header: false
user: 0
item: 1
rating: 2
time: 3
origin:
  folder: amazon-baby
  files:
    - name: ratings_Baby.csv
      url: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_Baby.csv
      checksum: sha256:a219f779b2694f660f1ee243f2af71d63c2c9828425e716569faace305e978d1
  page: https://snap.stanford.edu/data/amazon/productGraph/
  terms: not stated
  citation: McAuley et al., Amazon product data, 2014
  paper: [531890, 64426, 915446, 0.99997]
