"""Models and how they learn on one machine: training, privacy, metrics and export.

`tasks` is what a model is asked, and `split_model` is what a model must be. `acc_dtcn` is the
default one, and `adapter` makes one of the `forecaster` or of a user's `graph`. `config` and
`job_file` describe a job, `training` and `dp_sgd` run a round of it, and `export` and `cloud_plan`
turn the result into what devices and the cloud run.
"""
