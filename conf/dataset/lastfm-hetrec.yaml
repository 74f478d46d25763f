defaults:
  - file

name: lastfm-hetrec
origin:
  folder: lastfm-hetrec
  files:
    - name: user_artists.dat
      url: https://raw.githubusercontent.com/rafaelpossas/admusic/afcc86fc14ec5d96091e6706c019889739896434/data/user_artists.dat
      checksum: sha256:001400dc3c7d2667fca6e4ea6dc6acc31a9dd28ad5cd0f74cea988c019934d3b
  page: the HetRec 2011 Last.fm dataset
  terms: non-commercial use; cite Last.fm
  citation: Cantador, Brusilovsky and Kuflik, HetRec 2011
