"""The functions of `transformer_engine_torch`, for where TE cannot run them. One file a family."""
