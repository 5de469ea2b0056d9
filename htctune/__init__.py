"""Fine-tune on HTCondor pools, where an eviction costs nothing.

Three lines give any Trainer script staging, exact resume and the exit codes that train.sub expects:

    import htctune
    job = htctune.start()
    job.train(trainer)  # in place of trainer.train()
"""

from htctune.worker.job import Job, start

__all__ = ["Job", "start"]
