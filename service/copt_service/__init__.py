"""The experiment service: command line, Tune, MLflow, jobs and reports."""
