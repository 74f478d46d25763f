name: softmax
negatives: 512    # uniform items that the whole batch shares
temperature: 0.2  # the cosines are divided by it
