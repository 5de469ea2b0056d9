"""Fine-tune on HTCondor pools, where an eviction costs nothing.

Three lines give any Trainer script staging, exact resume and the exit codes that train.sub expects:

    import htctune
    job = htctune.start()
    job.train(trainer)  # in place of trainer.train()
"""

from htctune import old_names
from htctune.resume.job import TrainingJob as Job
from htctune.resume.job import start

__all__ = ["Job", "start"]

old_names.keep_working()
