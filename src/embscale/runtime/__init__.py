"""Process-level utilities: errors, files, the terminal, GPUs, JIT options, random streams and threads."""
