defaults:
  - file

name: amazon-books
header: false
user: 0
item: 1
rating: 2
time: 3
origin:
  folder: amazon-books
  files:
    - name: ratings_Books.csv
      url: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_Books.csv
      checksum: sha256:87d923ddac2aacf40c1d0e0e056dbf4bf69c9c7d41852c6b434e781e759c0707
  page: https://snap.stanford.edu/data/amazon/productGraph/
  terms: not stated
  citation: McAuley et al., Amazon product data, 2014
  paper: [8026324, 2330066, 22507155, 0.9999]
