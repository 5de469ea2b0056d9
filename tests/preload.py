"""What the fork server imports once, so that each training process starts in a fraction of a second."""

import gc
import os
from importlib.util import find_spec

os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error", "OMP_NUM_THREADS": "1"}

import sacrebleu  # noqa: F401
import seqscore.scoring  # noqa: F401
import sklearn.metrics  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401
import transformers

import htctune.data.prepare
import htctune.prediction.predicting
import htctune.prediction.testing
import htctune.resume.resumable
import htctune.tasks
import htctune.worker.export
import htctune.worker.loading
import htctune.worker.token_budget  # noqa: F401

if find_spec("bitsandbytes"):  # which peft would import in each process. `make gpu` does without it.
    import bitsandbytes  # noqa: F401
for name in ("BertForSequenceClassification", "LlamaForCausalLM", "T5Model", "AutoModelForCausalLM"):
    getattr(transformers, name)
gc.freeze()  # or each process would copy all that memory in its first collection
