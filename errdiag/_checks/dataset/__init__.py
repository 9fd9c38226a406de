"""`errdiag scan`: supervised workers run every sample, or every train step."""
