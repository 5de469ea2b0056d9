"""A job that can also run a Trainer."""

import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from htctune.errors import EXIT_CHECKPOINT, UserError
from htctune.job.checkpoints.side_archive import Paused
from htctune.job.job import BaseJob, S
from htctune.job.machine import ranks
from htctune.resume.guard import require_known_trainer
from htctune.resume.result import TrainResult

if TYPE_CHECKING:
    from transformers import Trainer


class TrainingJob(BaseJob[S]):
    def __init__(self, read_settings: Callable[[list[str]], S]) -> None:
        super().__init__(read_settings)
        if module := sys.modules.get("transformers.training_args"):
            self._watch_output_dirs(module.TrainingArguments)

    def _watch_output_dirs(self, arguments_class: Any) -> None:
        """Notes the output_dir of each TrainingArguments that is made.

        A script that only evaluates or predicts never hands its Trainer to `train`.
        """
        post_init = arguments_class.__post_init__

        def noting_the_folder(arguments: Any) -> None:
            post_init(arguments)
            self.output_folders.append(Path(arguments.output_dir).resolve())

        arguments_class.__post_init__ = noting_the_folder

    def begin(self, identity: dict[str, Any]) -> None:
        """Takes the run over.

        `train` calls this with what it can see in the Trainer. Call it earlier to be stricter, or to use `once`.
        """
        if "transformers.trainer" in sys.modules:  # then refuse before the store is touched and the data is prepared
            require_known_trainer()
        gc.freeze()  # the libraries' objects stay to the end, and looking through them takes seconds
        super().begin(identity)

    def train(
        self,
        trainer: "Trainer",
        export: Callable[[Path], None] | None = None,
        test: Callable[[BaseJob], None] | None = None,
        resume_from_checkpoint: str | bool | None = None,
    ) -> TrainResult:
        """Trains from the newest checkpoint, writes results/RUN/model, and returns the final metrics.

        On SIGTERM, this saves and ends the process. `export` replaces `trainer.save_model`.
        `test` is called once the model has been delivered.
        """
        self.output_folders.append(Path(str(trainer.args.output_dir)).resolve())
        try:
            require_known_trainer()
            if resume_from_checkpoint not in (None, True, False):
                raise UserError(
                    f"job.train finds the run's own checkpoint, and cannot resume from {resume_from_checkpoint}. Leave "
                    "resume_from_checkpoint out. To start from those weights, load your model from that folder."
                )
            from htctune.job.machine.device import tuned_for_slot
            from htctune.resume.identity import identity_of

            if not self.has_begun:
                self.begin(identity_of(trainer, self.run.pinned()))
            from htctune.resume.resumable import make_resumable  # only once the guard has accepted this Trainer

            with tuned_for_slot(self.settings.deterministic):
                result = make_resumable(trainer, self).train_to_the_end(export)
                self.step = result.global_step
                if test:
                    self._test(test, trainer)
            self.finish(metrics=result)
        except Exception as error:
            self.fail(error)
        return result

    def _test(self, test: Callable[[BaseJob], None], trainer: Any) -> None:
        from htctune.job.machine.device import moved_off_the_gpu

        def test_on_main() -> bool:
            self.run.reached(self.step, activity="testing")
            try:
                test(self)
            except Paused:
                return False
            return True

        if trainer.has_shards:  # the test needs the whole model on one GPU
            trainer.optimizer.state.clear()
        with nullcontext() if trainer.has_shards else moved_off_the_gpu(trainer.model):
            if ranks.on_main(test_on_main):
                return
            (self.stop_signal,) = ranks.highest(self.stop_signal)
            if self.stop_signal:
                self.leave_on_signal()
            self.leave(EXIT_CHECKPOINT, "checkpoint")
