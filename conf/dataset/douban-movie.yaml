# RecBole's Douban. It has 28 items, so a top-20 metric says little.
defaults:
  - file

name: douban-movie
member: DMSC.csv
user: Username
item: Movie_Name_EN
rating: Star
time: Date
origin:
  folder: douban-movie
  files:
    - name: DMSC.csv
      archive: archive.zip
  page: https://www.kaggle.com/utmhikari/doubanmovieshortcomments (it needs a login)
  terms: see the dataset's page on Kaggle
  citation: Douban Movie Short Comments, on Kaggle
  paper: [11257, 2281, 1330000, 0.99945]
