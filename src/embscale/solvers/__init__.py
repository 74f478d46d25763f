"""Models that are fitted in one call, and baselines that have no embedding width. None of them imports torch."""
