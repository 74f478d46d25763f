defaults:
  - file

name: pinterest
header: false
user: 0
item: 1
origin:
  folder: pinterest
  files:
    - name: pinterest-20.train.rating
      url: https://raw.githubusercontent.com/hexiangnan/neural_collaborative_filtering/master/Data/pinterest-20.train.rating
      mirrors:
        - https://raw.githubusercontent.com/hexiangnan/neural_collaborative_filtering/4aab159e81c44b062c091bdaed0ab54ac632371f/Data/pinterest-20.train.rating
      checksum: git:99813f8ed7486c36fa0f405e3f400db5d6fed0be
  page: https://github.com/hexiangnan/neural_collaborative_filtering
  terms: not stated
  citation: He et al., WWW 2017
  paper: [55187, 9911, 1445622, 0.99736]
