"""`eval` and `bench`: a checkpoint beside its original."""
