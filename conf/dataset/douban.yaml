# Douban Book, on which graph recommenders are usually tested. RecBole's Douban is douban-movie.
defaults:
  - file

name: douban
format: adjacency
resplit: true
origin:
  folder: douban
  files:
    - name: train.txt
      url: https://raw.githubusercontent.com/ZzYUuuu/LightCCF/36dc7564bfaf2b4d65afae9a32425a4121f8922d/dataset/douban-book/train.txt
      checksum: sha256:de1ea9b264fb459643ef0729584aacaa7ef5da4ada8f195eb1392beea4f2b905
    - name: test.txt
      url: https://raw.githubusercontent.com/ZzYUuuu/LightCCF/36dc7564bfaf2b4d65afae9a32425a4121f8922d/dataset/douban-book/test.txt
      checksum: sha256:fa899e46e741adca662a5814bd4858a37f00c69518de6282b0cd215bba97ca9d
  page: https://github.com/ZzYUuuu/LightCCF
  terms: not stated
  citation: Douban Book, as distributed with LightCCF
  paper: [11257, 2281, 1330000, 0.99945]
