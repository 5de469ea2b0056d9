"""What the fork server imports once, so that each training process starts in a fraction of a second.

A process cannot use CUDA if its parent has started it, so nothing here may. As a program, this checks that.
"""

import gc
import importlib
import os
import sys
from importlib.util import find_spec

os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking whether there is a GPU would start CUDA

import torch.distributed.checkpoint
import transformers

import htctune.api.predicting
import htctune.api.training
import htctune.resume.resumable  # noqa: F401

optional = ["sacrebleu", "seqscore.scoring", "sklearn.metrics"]
if not torch.cuda.is_available():  # importing it asks the GPU for its capability
    optional.append("bitsandbytes")
for name in optional:
    if find_spec(name.partition(".")[0]):
        importlib.import_module(name)
for name in ("BertForSequenceClassification", "LlamaForCausalLM", "T5Model", "AutoModelForCausalLM"):
    getattr(transformers, name)
if torch.cuda.is_initialized():
    raise RuntimeError("A library has started CUDA while it was imported. Set HTCTUNE_NO_PRELOAD=1.")
gc.freeze()  # or each process would copy all that memory in its first collection

if __name__ == "__main__" and torch.cuda.is_available():
    # A library can also start CUDA behind torch's back, which only a try shows.
    if not os.fork():
        torch.ones(1, device="cuda").item()
        os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
