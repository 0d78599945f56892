"""The functions that Transformer Engine lacks, has removed, or cannot run on some input."""
