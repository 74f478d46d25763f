name: drop
save_ratio: 0.95  # the fraction of each batch that is kept
get_low: true     # keep the lowest losses; false keeps the highest
