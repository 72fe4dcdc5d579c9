"""The command line: one file a command. Nothing here imports PyTorch until a command runs."""
