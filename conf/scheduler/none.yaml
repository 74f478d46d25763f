name: none  # a constant learning rate
