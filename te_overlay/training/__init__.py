"""The names that whole models and optimizers were pickled under in format version 1."""
