defaults:
  - file

name: modcloth-marketbias
origin:
  folder: modcloth-marketbias
  files:
    - name: ratings.csv
      url: https://raw.githubusercontent.com/MilkFeng/LightGCN/1836e339fa0d3ab55fe495192b1d9cd39f94a819/data/modcloth/ratings.csv
      checksum: sha256:2ecb34dfbac85c695cd0742f39228cac882528c87df064571bf6bfb8c6bca9d6
  page: https://github.com/MengtingWan/marketBias
  terms: not stated
  citation: Wan, Ni, Misra and McAuley, WSDM 2020
