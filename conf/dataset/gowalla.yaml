defaults:
  - file

name: gowalla
header: false
user: 0
item: 4
time: 1
origin:
  folder: gowalla
  files:
    - name: loc-gowalla_totalCheckins.txt
      archive: loc-gowalla_totalCheckins.txt.gz
      url: https://snap.stanford.edu/data/loc-gowalla_totalCheckins.txt.gz
      checksum: sha256:c1c3e19effba649b6c89aeab3c1f9459fad88cfdc2b460fc70fd54e295d83ea0
  page: https://snap.stanford.edu/data/
  terms: not stated
  citation: Cho, Myers and Leskovec, KDD 2011
  paper: [107092, 1280969, 6442892, 0.9999]
