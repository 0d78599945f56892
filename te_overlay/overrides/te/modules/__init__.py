"""TE's modules on any shape and any device. Each call is routed at the module's `forward`."""
