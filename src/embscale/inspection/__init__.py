"""Loading and checking the classes that a config names, above all users' own, before a sweep starts."""
