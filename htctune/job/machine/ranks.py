"""Several GPUs: one process for each, and the few things that they must agree on.

Accelerate does the data parallelism. The processes are started here and not by torchrun, which turns
every exit code into 1 and kills its workers 30 seconds after SIGTERM.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from htctune.errors import EXIT_CHECKPOINT
from htctune.job.machine import slot

T = TypeVar("T")
SECONDS_TO_FOLLOW = 60  # once one process has left, the others may be stuck waiting for it
LAUNCHER = "HTCTUNE_LAUNCHER"  # the variable with its process id


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank() == 0


def launch(processes: int) -> int:
    """Runs this program once for each GPU, passes signals on, and returns the exit code that explains the end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        LAUNCHER: str(os.getpid()),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # or a page of stack frames would bury the reason for stopping
        "OMP_NUM_THREADS": str(max(1, slot.cpus() // processes)),
    }
    shared.setdefault("NCCL_P2P_LEVEL", "NVL")  # direct copies between GPUs without NVLink hang on some machines
    if slot.lacks_shared_memory():
        shared["NCCL_SHM_DISABLE"] = "1"
    command = [sys.executable, *sys.argv]
    running = {}
    for index in map(str, range(processes)):
        child = subprocess.Popen(command, env=shared | {"RANK": index, "LOCAL_RANK": index})
        running[child.pid] = child

    def pass_on(number: int, _: Any = None) -> None:
        for pid in list(running):
            os.kill(pid, signal.SIGKILL if number == signal.SIGALRM else number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
        signal.signal(number, pass_on)
    codes = []
    while running:
        pid, status = os.wait()
        running.pop(pid, None)
        codes.append(code := os.waitstatus_to_exitcode(status))
        if code:
            signal.alarm(SECONDS_TO_FOLLOW)
        if code not in (0, EXIT_CHECKPOINT, 128 + signal.SIGTERM, 128 + signal.SIGINT):
            pass_on(signal.SIGTERM)
    # The first process to fail gives the cause. The others only notice that it is gone.
    code = next(filter(None, codes), 0)
    return code if code >= 0 else 128 - code


def end_with_launcher() -> None:
    """Stops this process when its launcher is gone.

    A killed launcher passes no signal on, and its processes would train on unseen.
    """

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    if launcher := os.environ.pop(LAUNCHER, None):
        threading.Thread(target=watch, args=[int(launcher)], daemon=True).start()


def on_main(work: Callable[[], T]) -> T:
    """Does the work in the first process. The others wait for it, and get its result too."""
    if count() == 1:
        return work()
    import torch.distributed

    group = _control_group()
    box: list[Any] = [work() if is_main() else None]
    torch.distributed.broadcast_object_list(box, src=0, group=group)
    return box[0]


def wait_for_all() -> None:
    highest(0)


def highest(*values: int) -> list[int]:
    """Returns each value's maximum over all processes."""
    if count() == 1:
        return list(values)
    import torch.distributed

    tensor = torch.tensor(values, dtype=torch.int64)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group=_control_group())
    return tensor.tolist()


@cache
def _control_group() -> Any:
    """Returns a process group on the CPU with a long timeout.

    Preparing data can outlast the timeout of the group that carries gradients.
    """
    import torch.distributed

    if not torch.distributed.is_initialized():
        uses_gpus = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU") != "true"
        torch.distributed.init_process_group("nccl" if uses_gpus else "gloo")
    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=1))
