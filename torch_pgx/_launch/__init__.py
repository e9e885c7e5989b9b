"""python -m torch_pgx run: torchrun's environment on top of an MPI job."""
