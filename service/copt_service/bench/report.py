from benchmarks.report import made_up_runs as made_up_runs
