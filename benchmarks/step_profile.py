"""train.py, with a profile of its steps after the second. It takes the same arguments."""

import runpy
import time

import torch
from transformers import TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS

from benchmarks.measure import KIT, print_header, print_row

WARM_UP_STEPS = 2
MATRIX_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm"}


class Profiler(TrainerCallback):
    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == WARM_UP_STEPS:
            self.profile = torch.profiler.profile()
            self.profile.start()
            self.began = time.monotonic()
        elif state.global_step == state.max_steps > WARM_UP_STEPS:
            microseconds = 1e6 * (time.monotonic() - self.began)
            self.profile.stop()
            spent = "self_cpu_time_total" if args.use_cpu else "self_device_time_total"
            operators = [event for event in self.profile.key_averages() if event.key.startswith("aten::")]
            report({event.key: getattr(event, spent) / microseconds for event in operators})


def report(shares: dict[str, float]) -> None:
    print_header("What", "Share of the steps' time")
    print_row("Matrix products", f"{sum(shares.get(name, 0) for name in MATRIX_PRODUCTS):.0%}")
    for name in sorted(shares.keys() - MATRIX_PRODUCTS, key=shares.get, reverse=True)[:8]:
        print_row(name, f"{shares[name]:.0%}")
    print_row("Outside torch's operators", f"{1 - sum(shares.values()):.0%}")


if __name__ == "__main__":
    DEFAULT_CALLBACKS.append(Profiler)
    runpy.run_path(str(KIT / "train.py"), run_name="__main__")
