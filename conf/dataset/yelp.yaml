defaults:
  - file

name: yelp
user: user_id
item: business_id
rating: stars
time: date
origin:
  folder: yelp
  files:
    - name: yelp_academic_dataset_review.json
  page: dataset.tgz in https://www.kaggle.com/datasets/yelp-dataset/yelp-dataset/versions/1 (it needs a login)
  terms: Yelp's dataset agreement; no public redistribution
  citation: Yelp Open Dataset, 2018
  paper: [1326101, 174567, 5261669, 0.99998]
