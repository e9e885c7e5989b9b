"""pgx_mpi beside its peers. Run `python -m benchmarks --help`."""
