"""Models and how they learn on one machine: training, privacy, metrics and export.

`acc_dtcn` is the model. `config` and `job_file` describe a job, `training` and `dp_sgd` run a round
of it, and `export` and `cloud_plan` turn the result into what devices and the cloud run.
"""
